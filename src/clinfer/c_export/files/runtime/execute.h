/* Goes through one executable's commands. */
#ifndef CLINFER_EXECUTE_H
#define CLINFER_EXECUTE_H

#include "in_process.h"
#include "launches.h"
#include "state.h"

#define MOST_ROUNDS 100000 /* of a loop together with those inside it */

static bool load_tables(session *s, loaded *x) {
    const executable *code = x->code;
    if (x->results) return true;
    for (int at = 0; at < code->launch_count; at++) x->takes_indices |= code->launches[at].indexed != NULL;
    return ENSURE(s, x->capacities, size_t, code->buffer_count) &&
           ENSURE(s, x->offsets, uint64_t, code->buffer_count) &&
           ENSURE(s, x->piece_sizes, size_t, code->buffer_count) && ENSURE(s, x->homes, place, code->buffer_count) &&
           ENSURE(s, x->argument_of, int, code->buffer_count) &&
           ENSURE(s, x->launches, bound_kernel, code->launch_count) &&
           ENSURE(s, x->chains, bound_kernel, code->chain_count) &&
           ENSURE(s, x->results, tensor, code->output_count + code->cache_count);
}

static void unload(session *s, loaded *x) {
    forget_recording(s, x);
    for (int at = 0; x->launches && at < x->code->launch_count; at++)
        if (x->launches[at].kernel) s->cl.ReleaseKernel(x->launches[at].kernel);
    for (int at = 0; x->chains && at < x->code->chain_count; at++)
        if (x->chains[at].kernel) s->cl.ReleaseKernel(x->chains[at].kernel);
    if (x->again) s->cl.ReleaseKernel(x->again);
    if (x->helpers) s->cl.ReleaseKernel(x->helpers);
    if (x->library) dlclose(x->library);
    release_block(s, &x->table);
    release_block(s, &x->rows);
    release_host(s, &x->cells);
    void *const arrays[] = {x->capacities,  x->offsets,  x->piece_sizes, x->homes,
                            x->argument_of, x->launches, x->chains,      x->results};
    for (int at = 0; at < COUNT(arrays); at++) free(arrays[at]);
}

/* Makes the kernels for one way of running. Chains are given up if one cannot be built. */
static bool build(session *s, loaded *x, bool chained) {
    chained = chained && s->chains && x->code->chain_count > 0;
    if (x->is_built && x->chained == chained) return true;
    if (chained && !(s->in_process ? build_work_stealing(s, x) : build_persistent(s, x))) {
        if (s->status != CLINFER_DEVICE_FAILED) return false;
        clear_failure(s);
        chained = s->chains = false;
    }
    x->chained = chained;
    x->is_bound = false;
    return x->is_built = build_launches(s, x);
}

/* Gets the memory and the kernels ready for the present shape. */
static bool get_ready(session *s, loaded *x, bool chained, bool on_copies) {
    const executable *code = x->code;
    /* A persistent kernel takes one buffer of activations. */
    if (!fit_arena(s, x) || !build(s, x, chained && (s->in_process || x->piece_count == 1))) return false;
    for (int at = 0; at < code->cache_count; at++) {
        tensor *result = &x->results[code->output_count + at];
        place *home = &x->homes[code->caches[at].buffer];
        if (!attach_cache(s, x, &code->caches[at], on_copies, result)) return false;
        x->is_bound &= home->mem == result->at.mem;
        *home = result->at;
    }
    x->is_bound &= x->releases == s->releases;
    if (x->is_bound && x->is_sized) return true;
    if (!x->is_bound) {
        s->undisturbed = NULL;
        find_homes(s, x);
    }
    if (x->chained && s->in_process) {
        update_rows(x);
        s->pace.seconds = 0;
    } else if (!update_launches(s, x)) {
        return x->is_bound = false;
    }
    x->releases = s->releases;
    return x->is_bound = x->is_sized = true;
}

static bool report_fault(session *s, const loaded *x, int32_t fault) {
    if (fault == 0) return true;
    s->stalled = fault == STALLED;
    if (s->stalled) return fail(s, CLINFER_DEVICE_FAILED, "the work-groups of a chain could not wait for each other");
    const char *layers = fault > 0 && fault <= x->code->launch_count ? x->code->launches[fault - 1].indexed : NULL;
    return fail(s, CLINFER_BAD_ARGUMENT, "an index is out of range in %s", layers ? layers : "the model");
}

/* Waits for the device, and tells whether its kernels met no fault. After one, the data means nothing. */
static bool settle(session *s, const loaded *x) {
    int32_t fault = 0;
    if (!s->may_have_faulted) return finish(s);
    if (!copy(s, on_host(s->report.bytes), s->fault.at, sizeof fault) || !finish(s)) return false;
    memcpy(&fault, s->report.bytes, sizeof fault);
    s->may_have_faulted = fault != 0;
    return report_fault(s, x, fault);
}

static bool read_condition(session *s, const loaded *x, const operand *condition, int64_t round, bool *holds) {
    unsigned char *byte = s->report.bytes + sizeof(int32_t);
    if (!copy(s, on_host(byte), locate(x, condition, round), 1) || !settle(s, x)) return false;
    *holds = *byte != 0;
    return true;
}

static bool do_chain(session *s, const loaded *x, int at, int64_t first_round, int64_t rounds) {
    const chain *c = &x->code->chains[at];
    if (!x->chained) return enqueue_launches(s, x, c->first, c->link_count, first_round);
    if (!s->in_process) return enqueue_chain(s, x, at, first_round, rounds);
    return finish(s) && report_fault(s, x, lead_chain(s, x, at, first_round, rounds));
}

static bool do_commands(session *s, const loaded *x, const command *commands, int count, int64_t round);

static bool count_rounds(session *s, const loop *l, int64_t rounds) {
    return (s->rounds += rounds) <= MOST_ROUNDS ||
           fail(s, CLINFER_BAD_ARGUMENT, "%s: the rounds of a loop are above the limit of %d", l->layers, MOST_ROUNDS);
}

static bool do_rounds(session *s, const loaded *x, const loop *l) {
    const int64_t count = number_of(x, l->count);
    int64_t taken = 0;
    bool is_flat = !l->state_count;
    for (int at = 0; at < l->body_count; at++)
        is_flat &= l->body[at].kind == DO_LAUNCHES || l->body[at].kind == DO_CHAIN;
    if (is_flat && !count_rounds(s, l, s->depth > 1 ? count : 0)) return false;
    if (is_flat && x->chained && l->body_count == 1 && l->body[0].kind == DO_CHAIN)
        return count <= 0 || do_chain(s, x, l->body[0].index, 0, count);

    for (bool goes_on = true; taken < count; taken++) {
        if (l->state_count && !read_condition(s, x, &l->states[0].at, taken, &goes_on)) return false;
        if (!goes_on) break;
        if (!count_rounds(s, l, !is_flat) || !do_commands(s, x, l->body, l->body_count, taken)) return false;
    }
    /* The rounds swap each state between two places, and what follows looks in the first. */
    for (int at = 0; taken % 2 && at < l->state_count; at++) {
        const port *state = &l->states[at];
        const tensor second = tensor_of(x, &state->shape, state->at.type, locate(x, &state->at, 1));
        if (!copy(s, locate(x, &state->at, 0), second.at, stored_size(&second))) return false;
    }
    return true;
}

static bool do_loop(session *s, const loaded *x, const loop *l) {
    if (s->depth++ == 0) s->rounds = 0;
    const bool ok = do_rounds(s, x, l);
    s->depth--;
    return ok;
}

static bool do_branch(session *s, const loaded *x, const branch *b, int64_t round) {
    bool holds = false;
    return read_condition(s, x, &b->condition, round, &holds) &&
           do_commands(s, x, holds ? b->then : b->otherwise, holds ? b->then_count : b->otherwise_count, round);
}

static bool do_commands(session *s, const loaded *x, const command *commands, int count, int64_t round) {
    bool ok = true;
    for (int at = 0; ok && at < count; at++) {
        const int index = commands[at].index;
        switch (commands[at].kind) {
        case DO_LAUNCHES: ok = enqueue_launches(s, x, index, commands[at].count, round); break;
        case DO_CHAIN: ok = do_chain(s, x, index, round, 1); break;
        case DO_LOOP: ok = do_loop(s, x, &x->code->loops[index]); break;
        case DO_BRANCH: ok = do_branch(s, x, &x->code->branches[index], round); break;
        }
    }
    return ok;
}

static bool feed(session *s, loaded *x, const port *input) {
    if (!make_plain(s, input->value)) return false;
    if (x->code->buffers[input->at.buffer].kind == IS_SCRATCH) return upload(s, locate(x, &input->at, 0), input->value);
    x->homes[input->at.buffer] = s->values[input->value].at;
    return true;
}

static bool note_result(session *s, const loaded *x, const port *output, tensor *result) {
    host_block *room = &s->memories[output->value].download;
    const place start = output->elements ? on_host(NULL) : locate(x, &output->at, 0);
    *result = tensor_of(x, &output->shape, output->at.type, start);
    if (!output->elements) return true;
    if (!reserve_host(s, room, stored_size(result))) return false;
    result->at = on_host(room->bytes);
    for (size_t at = 0; at < volume(result, 0, result->rank); at++)
        write_whole(room->bytes, result->type, at, number_of(x, output->elements[at]));
    return true;
}

/* Runs it on the session's values. Its `results` are there once the device has settled. */
static bool execute(session *s, loaded *x, bool chained, bool on_copies) {
    const executable *code = x->code;
    if (s->may_have_faulted && !clear(s, &s->fault)) return false; /* The last run failed. */
    s->may_have_faulted = false;
    if (!get_ready(s, x, chained, on_copies)) return false;
    for (int at = 0; at < code->input_count; at++)
        if (!feed(s, x, &code->inputs[at])) return false;
    if (!do_commands(s, x, code->commands, code->command_count, 0)) return false;
    for (int at = 0; at < code->output_count; at++)
        if (!note_result(s, x, &code->outputs[at], &x->results[at])) return false;
    return true;
}

#endif

/* The runtime's top: opens a session, takes a run through its stages, and closes the session. */
#ifndef CLINFER_RUN_H
#define CLINFER_RUN_H

#include "trials.h"
#include "weights.h"

/* ---- Opening and closing ---- */

static bool check_options(session *s, const clinfer_options *options) {
    const uint16_t one = 1;
    if (*(const unsigned char *)&one != 1) return fail(s, CLINFER_NO_DEVICE, "the host must be little-endian");
    if (options->weights && options->weights_path)
        return fail(s, CLINFER_BAD_ARGUMENT, "give weights or weights_path, not both");
    if (options->sole_user && (options->context || options->queue))
        return fail(s, CLINFER_BAD_ARGUMENT, "a model in the application's context cannot be the device's sole_user");
    return use_cache_folder(s, options->cache_folder);
}

static bool allocate_tables(session *s) {
    const description *model = s->model;
    if (!ENSURE(s, s->executables, loaded, model->executable_count)) return false;
    for (int at = 0; at < model->executable_count; at++) {
        s->executables[at].code = model->executables[at];
        /* At worst, each buffer has a piece of the arena to itself. */
        if (model->executables[at]->buffer_count >= s->arena_count)
            s->arena_count = model->executables[at]->buffer_count + 1;
    }
    return ENSURE(s, s->arena, block, s->arena_count) && ENSURE(s, s->programs, built_program, model->program_count) &&
           ENSURE(s, s->weights, block, model->weights_count) && ENSURE(s, s->values, tensor, model->value_count) &&
           ENSURE(s, s->memories, value_memory, model->value_count) &&
           ENSURE(s, s->variables, variable_state, model->variable_count);
}

/* A persistent kernel's work-groups must all be resident at once. */
static bool has_units_for_chains(const session *s) {
    for (int at = 0; at < s->model->executable_count; at++) {
        const executable *code = s->model->executables[at];
        if (code->chain_count && (uint32_t)code->chains[0].groups > s->device.compute_units) return false;
    }
    return true;
}

static bool choose_launching(session *s, const clinfer_options *options) {
    const chain_kind kind = options->single_launches ? NO_CHAINS : s->model->chains;
    s->chains = kind == WORK_STEALING_CHAINS ? enter_process(s) : kind == PERSISTENT_CHAINS && has_units_for_chains(s);
    s->replays = s->model->replays && !options->single_launches && open_command_buffers(s);
    if (!reserve(s, &s->fault, sizeof(int32_t)) || !reserve_host(s, &s->report, 2 * sizeof(int32_t))) return false;
    if (!s->chains || s->in_process) return clear(s, &s->fault);
    if (!reserve(s, &s->counter, COUNTER_WORDS * sizeof(uint64_t)) || !clear(s, &s->fault)) return false;
    s->fixed_addresses = options->sole_user && driver_is_among(&s->device, "580 ") && keeps_addresses(s);
    return clear(s, &s->counter) && clear(s, &s->fault);
}

static clinfer_status open_session(session *s, const description *model, const clinfer_options *given) {
    clinfer_options options;
    memset(&options, 0, sizeof options);
    if (given) options = *given;
    s->model = model;
    s->random = options.seed ? options.seed : (uint64_t)time(NULL) << 32 ^ (uint64_t)clock() ^ (uintptr_t)s;
    const bool ok = check_options(s, &options) && allocate_tables(s) && open_device(s, &options) &&
                    choose_launching(s, &options) && load_weights(s, &options);
    s->is_open = finish(s) && ok;
    return s->status;
}

static void close_session(session *s) {
    const description *model = s->model;
    finish(s);
    dismiss_helpers(s);
    for (int at = 0; s->executables && at < model->executable_count; at++) unload(s, &s->executables[at]);
    for (int at = 0; s->programs && at < model->program_count; at++)
        if (s->programs[at].handle) s->cl.ReleaseProgram(s->programs[at].handle);
    for (int at = 0; s->weights && at < model->weights_count; at++) release_block(s, &s->weights[at]);
    for (int at = 0; s->arena && at < s->arena_count; at++) release_block(s, &s->arena[at]);
    for (int at = 0; s->memories && at < model->value_count; at++) {
        release_host(s, &s->memories[at].upload);
        release_host(s, &s->memories[at].download);
        release_block(s, &s->memories[at].between_stages);
    }
    for (int at = 0; s->variables && at < 2 * model->variable_count; at++)
        release_block(s, &s->variables[at / 2].rooms[at % 2]);
    for (int at = 0; at < s->lent_count; at++) release_host(s, &s->lent[at]);
    release_host(s, &s->report);
    release_block(s, &s->fault);
    release_block(s, &s->counter);
    release_block(s, &s->wanted);
    if (s->helper_queue) s->cl.ReleaseCommandQueue(s->helper_queue);
    if (s->queue) s->cl.Finish(s->queue);
    if (s->queue) s->cl.ReleaseCommandQueue(s->queue);
    if (s->context) s->cl.ReleaseContext(s->context);
    close_library(&s->cl);
    void *const arrays[] = {s->executables, s->programs,  s->weights, s->arena,        s->values,
                            s->memories,    s->variables, s->lent,    s->cache_folder, s->pool};
    for (int at = 0; at < COUNT(arrays); at++) free(arrays[at]);
}

/* Begins a call. A session that could not be opened keeps the error that says why. */
static bool begin(session *s) {
    if (s->is_open) clear_failure(s);
    return s->is_open;
}

static void keep_programs(session *s) {
    if (!s->has_unsaved) return;
    dismiss_helpers(s); /* PoCL 3 aborts if a kernel is running while its binary is made. */
    save_programs(s);
}

static void *lend_memory(session *s, size_t size) {
    if (!begin(s)) return NULL;
    host_block *lent = (host_block *)realloc(s->lent, ((size_t)s->lent_count + 1) * sizeof *lent);
    if (!allocated(s, lent)) return NULL;
    s->lent = lent;
    memset(&lent[s->lent_count], 0, sizeof *lent);
    return reserve_host(s, &lent[s->lent_count], size) ? lent[s->lent_count++].bytes : NULL;
}

static clinfer_status prepare_session(session *s) {
    bool ok = begin(s);
    for (int at = 0; ok && at < s->model->executable_count; at++) {
        loaded *x = &s->executables[at];
        ok = load_tables(s, x) && build(s, x, true) && (!needs_check(s, x) || build(s, x, false));
    }
    keep_programs(s);
    return s->status;
}

/* ---- Inputs and outputs ---- */

/* Whether the application's buffer has `size` bytes from `offset` on. */
static bool check_buffer(session *s, const char *name, ocl_mem buffer, size_t offset, size_t size) {
    ocl_context context = NULL;
    size_t whole = 0;
    if (!CALL(s, GetMemObjectInfo, buffer, OCL_MEM_CONTEXT, sizeof context, &context, NULL) ||
        !CALL(s, GetMemObjectInfo, buffer, OCL_MEM_SIZE, sizeof whole, &whole, NULL))
        return explain(s, ", for the buffer of \"%s\"", name);
    if (context != s->context)
        return fail(s, CLINFER_BAD_ARGUMENT, "the buffer of \"%s\" lies in another context than the model's", name);
    return (offset <= whole && size <= whole - offset) ||
           fail(s, CLINFER_BAD_ARGUMENT, "\"%s\" takes %zu bytes from offset %zu, and its buffer has %zu", name, size,
                offset, whole);
}

static bool take_shape(session *s, const clinfer_tensor_info *info, const clinfer_input *input, tensor *x) {
    double size = (double)clinfer_type_size(info->type);
    x->rank = info->rank < 0 ? input->rank : info->rank;
    if (x->rank < 0 || x->rank > CLINFER_MAX_RANK || (input->rank && input->rank != x->rank))
        return fail(s, CLINFER_BAD_ARGUMENT, "the input \"%s\" cannot have the rank %d", info->name, input->rank);
    for (int axis = 0; axis < x->rank; axis++) {
        const bool is_implied = input->shape[axis] == 0 && info->rank >= 0 && !info->shape[axis].name;
        x->shape[axis] = is_implied ? info->shape[axis].low : input->shape[axis];
        size *= x->shape[axis] < 0 ? (double)SIZE_MAX : (double)x->shape[axis];
    }
    if (!check_extents(s, "input", x, info)) return false;
    return size < (double)(SIZE_MAX / 2) || fail(s, CLINFER_BAD_ARGUMENT, "the input \"%s\" is too large", info->name);
}

static bool take_input(session *s, const clinfer_tensor_info *info, const clinfer_input *input, tensor *x) {
    const place at = {on_host(input->data).host, input->buffer, input->offset};
    memset(x, 0, sizeof *x);
    if (info->optional && !input->data && !input->buffer) return true;
    x->exists = true;
    x->type = x->stored = info->type;
    x->at = at;
    if (!take_shape(s, info, input, x)) return false;

    const size_t size = stored_size(x);
    if ((input->data && (input->buffer || input->offset)) || (!input->data && !input->buffer && size > 0))
        return fail(s, CLINFER_BAD_ARGUMENT, "the input \"%s\" needs either data, or a buffer and an offset",
                    info->name);
    if (input->size != size && (input->size || !input->buffer)) {
        fail(s, CLINFER_BAD_ARGUMENT, "the input \"%s\" has %zu bytes, and needs %zu for the shape ", info->name,
             input->size, size);
        explain_shape(s, x);
        return false;
    }
    return !input->buffer || check_buffer(s, info->name, input->buffer, input->offset, size);
}

/* An input may be an output of the last run, whose memory this run will use again. */
static bool secure_input(session *s, int value) {
    tensor *x = &s->memories[value].given;
    host_block *own = &s->memories[value].upload;
    for (int at = 0; x->at.host && at < s->model->value_count; at++) {
        if (!lies_in(x->at.host, &s->memories[at].download)) continue;
        if (!reserve_host(s, own, stored_size(x))) return false;
        x->at = on_host(memcpy(own->bytes, x->at.host, stored_size(x)));
    }
    return true;
}

/* SplitMix64. */
static void draw_entropy(session *s, tensor *x) {
    const tensor seed = {true, 1, {2}, CLINFER_UINT32, CLINFER_UINT32, 0, on_host(&s->entropy)};
    uint64_t bits = s->random += UINT64_C(0x9E3779B97F4A7C15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94D049BB133111EB);
    s->entropy = bits ^ bits >> 31;
    *x = seed;
}

/* Tells the caller an output's shape, and whether it fits where it should go. */
static bool announce(session *s, const char *name, const tensor *x, clinfer_output *output) {
    output->data = NULL;
    output->size = volume(x, 0, x->rank) * clinfer_type_size(x->type);
    output->rank = x->rank;
    for (int axis = 0; axis < CLINFER_MAX_RANK; axis++) output->shape[axis] = axis < x->rank ? x->shape[axis] : 0;
    if (output->into && (output->buffer || output->offset))
        return fail(s, CLINFER_BAD_ARGUMENT, "the output \"%s\" goes either into memory, or to a buffer", name);
    if (output->buffer) return check_buffer(s, name, output->buffer, output->offset, output->size);
    return !output->into || output->size <= output->capacity ||
           fail(s, CLINFER_BAD_ARGUMENT, "the output \"%s\" takes %zu bytes, and its capacity is %zu", name,
                output->size, output->capacity);
}

/* Before the last stage runs, so that an output which does not fit costs no state. */
static bool announce_outputs(session *s, int signature, const loaded *x, clinfer_output *outputs) {
    const clinfer_signature *declared = &s->model->signatures[signature];
    const executable *code = x->code;
    bool ok = true;
    for (int at = 0; at < declared->output_count; at++) {
        const int value = s->model->entries[signature].outputs[at];
        tensor result = s->values[value];
        for (int each = 0; each < code->output_count; each++)
            if (code->outputs[each].value == value)
                result = tensor_of(x, &code->outputs[each].shape, code->outputs[each].at.type, on_host(NULL));
        for (int each = 0; each < code->cache_count; each++)
            if (code->caches[each].output == value)
                result = tensor_of(x, &code->caches[each].shape, code->caches[each].type, on_host(NULL));
        ok &= announce(s, declared->outputs[at].name, &result, &outputs[at]);
    }
    return ok;
}

/* Starts an output on its way. A graphics card reaches the application's memory only through page-locked memory. */
static bool deliver(session *s, int value, clinfer_output *output) {
    const place buffer = {NULL, output->buffer, output->offset};
    host_block *own = &s->memories[value].download;
    if (!make_plain(s, value)) return false;
    if (output->buffer) return copy(s, buffer, s->values[value].at, output->size);
    const bool is_direct = output->into && (s->device.shares_host_memory || is_lent(s, output->into));
    if (!is_direct && !reserve_host(s, own, output->size)) return false;
    output->data = is_direct ? output->into : own->bytes;
    return copy(s, on_host(output->data), s->values[value].at, output->size);
}

/* ---- A run ---- */

static bool refuse_shapes(session *s, int signature, bool is_first_stage) {
    const clinfer_signature *declared = &s->model->signatures[signature];
    const entry_point *entry = &s->model->entries[signature];
    fail(s, CLINFER_BAD_ARGUMENT, "the model was not compiled for %s", is_first_stage ? "" : "what it computes from ");
    for (int at = 0; at < declared->input_count; at++) {
        explain(s, "%s\"%s\" ", at ? ", " : "", declared->inputs[at].name);
        explain_shape(s, &s->memories[entry->inputs[at]].given);
    }
    if (entry->variable_count) {
        explain(s, " with the state \"%s\" ", entry->variables[0].info.name);
        explain_shape(s, &s->values[entry->variables[0].input]);
    }
    return explain(s, ": it cannot take these shapes, or they are beyond the ranges of its dimensions");
}

/* Sets `*chosen` to the stage's executable whose guards the values pass, if there is one. */
static bool choose(session *s, const stage *among, loaded **chosen) {
    int64_t numbers[MOST_FORMULAS];
    *chosen = NULL;
    for (loaded *x = s->executables + among->first; x < s->executables + among->first + among->count; x++) {
        const size_t size = (size_t)x->code->number_count * sizeof *numbers;
        for (int at = 0; at < x->code->read_count; at++)
            if (!fetch(s, x->code->reads[at])) return false;
        if (!x->code->match(s->values, numbers)) continue;
        x->is_sized &= memcmp(x->numbers, numbers, size) == 0;
        memcpy(x->numbers, numbers, size);
        return load_tables(s, *chosen = x);
    }
    return true;
}

/* Makes its results the session's values. Those that a later stage needs must leave the arena. */
static bool publish(session *s, const loaded *x) {
    const executable *code = x->code;
    for (int at = 0; at < code->cache_count; at++)
        s->values[code->caches[at].output] = x->results[code->output_count + at];
    for (int at = 0; at < code->output_count; at++) {
        const port *output = &code->outputs[at];
        tensor *value = &s->values[output->value];
        block *kept = &s->memories[output->value].between_stages;
        *value = x->results[at];
        if (code->next_stage < 0 || output->elements || code->buffers[output->at.buffer].kind != IS_SCRATCH) continue;
        if (!reserve_doubling(s, kept, stored_size(value)) || !copy(s, kept->at, value->at, stored_size(value)))
            return false;
        value->at = kept->at;
    }
    return true;
}

static bool run_stage(session *s, loaded *x) {
    if (!check_chains(s, x) || !choose_replay(s, x)) return false;
    return execute(s, x, true, false) && publish(s, x) && (x->code->next_stage < 0 || settle(s, x));
}

/* Gives the last stage's executable, or NULL after a failure. */
static loaded *run_stages(session *s, int signature, clinfer_output *outputs) {
    const entry_point *entry = &s->model->entries[signature];
    const clinfer_signature *declared = &s->model->signatures[signature];
    loaded *x = NULL;
    for (int at = 0; at < s->model->value_count; at++) s->values[at].exists = false;
    for (int at = 0; at < declared->input_count; at++)
        s->values[entry->inputs[at]] = s->memories[entry->inputs[at]].given;
    if (entry->entropy >= 0) draw_entropy(s, &s->values[entry->entropy]);
    if (!feed_variables(s, entry)) return NULL;

    for (int next = entry->first_stage; next >= 0; next = x->code->next_stage) {
        if (!choose(s, &s->model->stages[next], &x)) return NULL;
        if (!x && !refuse_shapes(s, signature, next == entry->first_stage)) return NULL;
        if (x->code->next_stage < 0 && !announce_outputs(s, signature, x, outputs)) return NULL;
        if (!run_stage(s, x)) return NULL;
    }
    if (!stow_variables(s, entry)) return NULL;
    for (int at = 0; at < declared->output_count; at++)
        if (!deliver(s, entry->outputs[at], &outputs[at])) return NULL;
    return settle(s, x) ? x : NULL;
}

static bool take_inputs(session *s, int signature, const clinfer_input *inputs, const clinfer_output *outputs) {
    if (signature < 0 || signature >= s->model->signature_count)
        return fail(s, CLINFER_BAD_ARGUMENT, "the model has no signature %d", signature);
    const clinfer_signature *declared = &s->model->signatures[signature];
    if ((declared->input_count && !inputs) || (declared->output_count && !outputs))
        return fail(s, CLINFER_BAD_ARGUMENT, "a run needs its inputs and its outputs");
    for (int at = 0; at < declared->input_count; at++) {
        const int value = s->model->entries[signature].inputs[at];
        if (!take_input(s, &declared->inputs[at], &inputs[at], &s->memories[value].given) || !secure_input(s, value))
            return false;
    }
    return true;
}

static clinfer_status run_session(session *s, int signature, const clinfer_input *inputs, clinfer_output *outputs) {
    if (!begin(s) || !take_inputs(s, signature, inputs, outputs)) return s->status;
    s->busy |= s->shares_context; /* The application may have queued what makes the inputs. */
    s->stalled = false;
    const double began = s->replays || s->in_process ? seconds_now() : 0;
    if (s->in_process) begin_pace(&s->pace, began);
    loaded *last = run_stages(s, signature, outputs);
    if (s->stalled) { /* Another program holds part of the GPU. */
        clear_failure(s);
        s->chains = false;
        last = run_stages(s, signature, outputs);
    }
    finish(s); /* Even after a failure, nothing may still be using the application's memory. */
    if (s->in_process) rest_helpers(s);

    for (int at = 0; at < s->model->signatures[signature].output_count; at++) {
        clinfer_output *output = &outputs[at];
        if (last && output->into && output->data != output->into) memcpy(output->into, output->data, output->size);
        if (!last || output->into) output->data = last ? output->into : NULL;
    }
    if (!last) {
        s->undisturbed = NULL;
        return s->status;
    }
    commit_variables(s, &s->model->entries[signature]);
    release_outgrown(s, last->code);
    if (s->replays) note_time(s, last, seconds_now() - began);
    keep_programs(s);
    return s->status;
}

#endif

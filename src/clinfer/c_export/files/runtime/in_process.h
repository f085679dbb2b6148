/* Work-stealing chains on PoCL, whose buffers are host memory and whose programs are shared libraries.
 *
 * Waking a thread and being woken by it costs more than a small model takes. So the calling thread enters the compiled
 * code itself. The driver's threads join in as they wake, and linger a moment if another run is expected. */
#ifndef CLINFER_IN_PROCESS_H
#define CLINFER_IN_PROCESS_H

#include "arena.h"
#include "programs.h"

/* The table holds 64-bit numbers: some cells of its own, a cache line for each thread, then a row for each launch.
 * A row is its kind, its work-groups, its number, the address of each operand, and its sizes. */
enum { CELL_WIDTH = 4, CELL_ENTRY = 5, CELL_ECHO = 6, CELL_FAULT = 7, CELL_TICKETS = 32, CELLS_A_LINE = 16 };
enum { ROW_ARGUMENTS = 3, MOST_CALLS_QUEUED = 64, POOL_ALIGNMENT = 128 };
#define NOBODY UINT64_MAX

static volatile uint64_t *cells_in(const block *b) {
    return (volatile uint64_t *)(void *)b->at.host;
}

static void *local_pool(const session *s) {
    return (char *)s->pool + (POOL_ALIGNMENT - (uintptr_t)s->pool % POOL_ALIGNMENT);
}

/* Tells whether the host can work in the buffers, and if so gets ready to. This goes beyond OpenCL, so it is kept to
 * the versions that it was tried on, and checked. */
static bool enter_process(session *s) {
#if defined(__linux__) && UINTPTR_MAX == UINT64_MAX
    uint64_t seen = 0;
    int32_t code = 0;
    s->in_process = s->device.is_pocl_cpu && driver_is_among(&s->device, "3.0 3.1 5.0 6.0 7.1 ");
    if (s->in_process && reserve(s, &s->wanted, sizeof seen) && finish(s)) {
        const place buffer = {NULL, s->wanted.at.mem, 0};
        *cells_in(&s->wanted) = NOBODY;
        copy(s, on_host(&seen), buffer, sizeof seen);
        finish(s);
    }
    if (seen == NOBODY) {
        s->helper_queue = s->cl.CreateCommandQueue(s->context, s->device.id, 0, &code);
        s->pool = malloc((size_t)s->device.local_memory + 4096);
    }
    s->in_process = s->helper_queue && s->pool;
    s->pace.cores = usable_cores((int)larger(s->device.compute_units, 1));
    clear_failure(s);
#endif
    return s->in_process;
}

/* PoCL unloads idle programs, so the one around `address` is held open. NULL if there is none. */
static void *hold_library(uint64_t address) {
#if defined(__linux__) && defined(RTLD_NOLOAD)
    Dl_info info;
    if (dladdr((void *)(uintptr_t)address, &info)) return dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
#endif
    (void)address;
    return NULL;
}

static size_t first_row(const loaded *x) {
    return CELL_TICKETS + (size_t)x->code->chains[0].groups * CELLS_A_LINE;
}

/* Which executable's helpers should stay. */
static uint64_t call_of(const session *s, const loaded *x) {
    return (uint64_t)(x - s->executables) + 1;
}

/* All of an executable's chains are one program. Launched with no call, its kernel tells where `lead` is. */
static bool build_work_stealing(session *s, loaded *x) {
    const executable *code = x->code;
    const uint64_t no_call = 0, call = call_of(s, x);
    const size_t one = 1;
    if (x->lead) return true;
    for (const launch *l = code->launches; l < code->launches + code->launch_count; l++) {
        int width = ROW_ARGUMENTS + l->size_count;
        for (int at = 0; at < l->operand_count; at++) width += l->operands[at].mask ? 3 : 1;
        if (width > x->row_width) x->row_width = width;
    }
    if (!make_kernel(s, code->chains[0].program, &x->helpers) ||
        !reserve(s, &x->rows, (first_row(x) + (size_t)x->row_width * (size_t)code->launch_count) * sizeof(uint64_t)) ||
        !clear(s, &x->rows) || !SET_ARGUMENT(s, x->helpers, 0, x->rows.at.mem) ||
        !SET_ARGUMENT(s, x->helpers, 1, s->wanted.at.mem) || !SET_ARGUMENT(s, x->helpers, 2, no_call) ||
        !ENQUEUE(s, NDRangeKernel, x->helpers, 1, NULL, &one, &one) || !finish(s) ||
        !SET_ARGUMENT(s, x->helpers, 2, call))
        return false;

    volatile uint64_t *cells = cells_in(&x->rows);
    const lead_function lead = (lead_function)(uintptr_t)cells[CELL_ENTRY];
    cells[CELL_WIDTH] = (uint64_t)x->row_width;
    x->library = hold_library(cells[CELL_ENTRY]);
    if (x->library) lead(x->rows.at.host, local_pool(s), 1, 2, 0); /* With no links, it adds up its arguments. */
    if (!x->library || cells[CELL_ECHO] != (uintptr_t)x->rows.at.host + (uintptr_t)local_pool(s) + 3)
        return fail(s, CLINFER_DEVICE_FAILED, "the driver's compiled code cannot be called from the host");
    x->lead = lead;
    return true;
}

/* For the present shape, arena and caches. */
static void update_rows(loaded *x) {
    x->is_shared = false;
    for (const chain *c = x->code->chains; c < x->code->chains + x->code->chain_count; c++) {
        for (int number = c->first; number < c->first + c->link_count; number++) {
            const launch *l = &x->code->launches[number];
            int64_t *cell = (int64_t *)(void *)x->rows.at.host + first_row(x) + (size_t)number * (size_t)x->row_width;
            x->is_shared |= number_of(x, l->groups) > 1;
            *cell++ = c->links[number - c->first].kind;
            *cell++ = number_of(x, l->groups);
            *cell++ = number + 1;
            for (const operand *o = l->operands; o < l->operands + l->operand_count; o++) {
                *cell++ = (int64_t)(uintptr_t)locate(x, o, 0).host;
                if (!o->mask) continue;
                *cell++ = o->mask;
                *cell++ = number_of(x, o->stride);
            }
            for (int at = 0; at < l->size_count; at++) *cell++ = number_of(x, l->sizes[at]);
        }
    }
}

static void dismiss_helpers(session *s) {
    if (!s->helper_queue) return;
    *cells_in(&s->wanted) = NOBODY;
    s->cl.Finish(s->helper_queue);
    s->calls_queued = 0;
}

/* The result does not depend on who turns up, so a failure here costs only time. */
static void wake_helpers(session *s, const loaded *x) {
    const size_t one = 1, helpers = smaller((size_t)x->code->chains[0].groups, (size_t)team_size(&s->pace)) - 1;
    const bool are_there = *cells_in(&s->wanted) == call_of(s, x);
    if (!x->is_shared || helpers == 0 || (are_there && helpers == s->helpers)) return;
    if (++s->calls_queued > MOST_CALLS_QUEUED || are_there) dismiss_helpers(s);
    s->helpers = helpers;
    *cells_in(&s->wanted) = call_of(s, x);
    s->cl.EnqueueNDRangeKernel(s->helper_queue, x->helpers, 1, NULL, &helpers, &one, 0, NULL, NULL);
    s->cl.Flush(s->helper_queue);
}

/* After a run. They are not waited for. */
static void rest_helpers(session *s) {
    if (!end_pace(&s->pace, seconds_now())) *cells_in(&s->wanted) = NOBODY;
}

/* Runs a chain to its end, and gives the number of the launch that met a fault, or 0. */
static int32_t lead_chain(session *s, const loaded *x, int at, int64_t first_round, int64_t rounds) {
    const chain *c = &x->code->chains[at];
    const uint64_t links = (uint64_t)c->link_count;
    cells_in(&x->rows)[CELL_FAULT] = 0;
    wake_helpers(s, x);
    x->lead(x->rows.at.host, local_pool(s), (uint64_t)c->first << 32 | links, (uint64_t)first_round,
            links * (uint64_t)rounds);
    return (int32_t)cells_in(&x->rows)[CELL_FAULT];
}

#endif

/* Replays an executable's launches with one call, by cl_khr_command_buffer, if its first runs show that to be faster.
 * A recording holds one shape, so it is made only once a shape has run twice. Runs then take turns with and without. */
#ifndef CLINFER_REPLAY_H
#define CLINFER_REPLAY_H

#include "device.h"
#include "memory.h"

#define WORTHWHILE 0.98 /* the share of the plain time that a replay must stay under */
#define VERSION_OF(major, minor, patch) ((major) << 22 | (minor) << 12 | (patch))

/* The extension was provisional for years, and these functions have kept their parameters only from 0.9 to 1.0. */
static bool has_command_buffers(const session *s) {
    struct {
        uint32_t version;
        char name[64];
    } offered[256];
    const uint32_t oldest = s->device.is_pocl_cpu ? VERSION_OF(0, 9, 4) : VERSION_OF(0, 9, 0);
    size_t size = 0;
    if (s->cl.GetDeviceInfo(s->device.id, OCL_DEVICE_EXTENSION_VERSIONS, sizeof offered, offered, &size)) return false;
    for (size_t at = 0; at < size / sizeof *offered; at++)
        if (strcmp(offered[at].name, "cl_khr_command_buffer") == 0)
            return offered[at].version >= oldest && offered[at].version < VERSION_OF(1, 1, 0);
    return false;
}

static bool open_command_buffers(session *s) {
    ocl_platform platform = NULL;
    bool ok = has_command_buffers(s);
    s->cl.GetDeviceInfo(s->device.id, OCL_DEVICE_PLATFORM, sizeof platform, &platform, NULL);
#define X(result, name, parameters)                                                                                    \
    ok = ok && take_function(&s->cl.name, s->cl.GetExtensionFunctionAddressForPlatform(platform, "cl" #name));
    OCL_COMMAND_BUFFER_FUNCTIONS(X)
#undef X
    return ok;
}

/* For when an argument or a size has changed. */
static void forget_recording(session *s, loaded *x) {
    if (x->recording) {
        finish(s);
        s->cl.ReleaseCommandBufferKHR(x->recording);
    }
    x->recording = NULL;
    x->steady_runs = x->timed_runs = 0;
}

static bool is_worth_recording(const session *s, const loaded *x) {
    const executable *code = x->code;
    const bool is_one_list = code->command_count == 1 && code->commands[0].kind == DO_LAUNCHES && !code->cache_count;
    const bool is_steady = x->steady_runs >= 2 && x->is_sized && x->is_bound && x->releases == s->releases;
    return s->replays && !x->recording && x->replay != IS_SLOWER && is_steady && is_one_list && code->launch_count > 1;
}

static bool record(session *s, loaded *x) {
    int32_t code = 0;
    uint32_t last = 0;
    x->recording = s->cl.CreateCommandBufferKHR(1, &s->queue, NULL, &code);
    for (int at = 0; code == 0 && at < x->code->launch_count; at++) {
        const launch *l = &x->code->launches[at];
        const size_t group_size = (size_t)s->model->programs[l->program].group_size;
        const size_t items = (size_t)number_of(x, l->groups) * group_size;
        const uint32_t before = last; /* Early versions order commands by nothing but their sync points. */
        code = s->cl.CommandNDRangeKernelKHR(x->recording, NULL, NULL, x->launches[at].kernel, 1, NULL, &items,
                                             &group_size, at > 0, at > 0 ? &before : NULL, &last, NULL);
    }
    return code == 0 && s->cl.FinalizeCommandBufferKHR(x->recording) == 0;
}

/* False, and nothing happens, if the launches are still to be enqueued. */
static bool replayed(session *s, const loaded *x) {
    if (!x->recording || !x->replays_now || s->event_count == MOST_EVENTS) return false;
    return s->cl.EnqueueCommandBufferKHR(0, NULL, x->recording, 0, NULL, next_event(s)) == 0;
}

static int shortest_first(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Takes the time of a run that has ended well. */
static void note_time(session *s, loaded *x, double seconds) {
    if (x->steady_runs < 2) x->steady_runs++;
    if (!x->recording || x->replay != IS_UNDECIDED) return;
    x->times[x->replays_now][x->timed_runs / 2] = seconds;
    if (++x->timed_runs < 2 * REPLAY_TRIALS) return;
    for (int way = 0; way < 2; way++) qsort(x->times[way], REPLAY_TRIALS, sizeof(double), shortest_first);
    x->replay = x->times[1][REPLAY_TRIALS / 2] < WORTHWHILE * x->times[0][REPLAY_TRIALS / 2] ? IS_FASTER : IS_SLOWER;
    if (x->replay == IS_SLOWER) forget_recording(s, x);
}

#endif

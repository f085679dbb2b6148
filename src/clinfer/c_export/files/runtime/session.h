/* All that one created model holds, and how it reports a failure.
 * Functions that can fail return false, once they have said why. Whatever they made so far is freed with the rest. */
#ifndef CLINFER_SESSION_H
#define CLINFER_SESSION_H

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "pace.h"
#include "values.h"

#define MOST_EVENTS 1024
#define REPLAY_TRIALS 7            /* the runs that are timed each way */
#define IMAGE_ROW 16384            /* the pixels in a row of an image over a buffer, and the most rows */
#define ROW_BYTES (16 * IMAGE_ROW) /* of floats */

/* Memory that the session owns. */
typedef struct {
    place at;
    size_t size;
    ocl_mem images[2]; /* over all of it, of floats and of halves, once a kernel wants one */
} block;

/* Memory on the host. It is page-locked if it has a buffer behind it. */
typedef struct {
    unsigned char *bytes;
    ocl_mem locked;
    size_t size;
} host_block;

typedef struct {
    ocl_device id;
    char name[256], platform[256], platform_version[256], driver[128];
    uint64_t type, max_allocation, local_memory;
    uint32_t compute_units;
    int compute_capability; /* NVIDIA's, or 0 */
    bool is_pocl_cpu, shares_host_memory, rounds_division;
} device_info;

/* The memory that one of the model's values has, kept from run to run. */
typedef struct {
    host_block upload, download;
    block between_stages;
    tensor given; /* an input, as the caller gave it */
} value_memory;

/* A variable's next value goes to the room that its present one is not in, unless it is updated where it lies. */
typedef struct {
    tensor present, next;
    block rooms[2];
} variable_state;

typedef struct {
    ocl_program handle;
    uint64_t key;
    bool unsaved;
    bool checked; /* of a persistent kernel: it has given the results of single launches, now or before it was saved */
} built_program;

/* A kernel with its arguments bound, and its place in the table. */
typedef struct {
    ocl_kernel kernel;
    int32_t first_cell;
} bound_kernel;

typedef void (*lead_function)(void *table, void *pool, uint64_t rows, uint64_t first_round, uint64_t links);

typedef enum { IS_UNCHECKED, IS_UNDECIDED, IS_FASTER, IS_SLOWER } verdict;

/* An executable, as far as it has been loaded. */
typedef struct {
    const executable *code;
    int64_t numbers[MOST_FORMULAS];
    bool takes_indices;

    size_t *capacities;   /* of each scratch buffer */
    uint64_t *offsets;    /* in the arena, which is cut into pieces at each multiple of the largest allocation */
    size_t *piece_sizes;
    int piece_count;      /* 0 until it is laid out */
    place *homes;         /* of each buffer, in this run */
    tensor *results;      /* the outputs, then the caches */

    bool chained, is_built, is_bound, is_sized; /* what the kernels are ready for */
    unsigned long releases;                     /* the session's, when they were bound */
    bound_kernel *launches, *chains;
    int *argument_of; /* each buffer's place among a chain's arguments */
    ocl_kernel again; /* the only chain, without the buffers that it has just had */
    block table;
    host_block cells;

    /* Its launches in a command buffer */
    ocl_recording recording;
    verdict replay;
    bool replays_now;
    int steady_runs, timed_runs;
    double times[2][REPLAY_TRIALS]; /* without it, and with it */

    /* A work-stealing chain */
    block rows;
    int row_width;
    ocl_kernel helpers;
    lead_function lead;
    void *library;
    bool is_shared; /* whether a link has work for several threads */
} loaded;

typedef struct {
    const description *model;
    clinfer_status status;
    char error[2048];
    bool is_open;

    opencl cl;
    device_info device;
    ocl_context context;
    ocl_queue queue;
    bool shares_context;
    bool busy; /* whether the queue may hold commands */
    ocl_event events[MOST_EVENTS];
    int event_count, unflushed;

    char *cache_folder;
    built_program *programs;
    bool has_unsaved;
    block *weights;
    loaded *executables;
    block *arena;
    int arena_count;
    unsigned long releases; /* of buffers: kernels may still be bound to one */

    tensor *values;
    value_memory *memories;
    variable_state *variables;
    bool state_is_damaged;
    host_block *lent;
    int lent_count;
    uint64_t random, entropy;

    block fault;
    host_block report; /* the fault flag, and a condition's byte */
    bool may_have_faulted, stalled;
    int depth;
    int64_t rounds;

    bool chains;      /* false once one has failed or stalled */
    bool replays;     /* whether command buffers may be used */
    bool in_process;  /* whether the host works in the buffers itself */
    block counter;    /* of a persistent kernel's barrier */
    bool fixed_addresses;
    const loaded *undisturbed; /* the last to run, if nothing was allocated or copied on the device since */
    ocl_queue helper_queue;
    block wanted;     /* whose helpers should stay */
    void *pool;       /* the calling thread's local memory */
    size_t helpers;   /* how many were last called */
    int calls_queued;
    rhythm pace;
} session;

#if defined(__GNUC__)
#define LIKE_PRINTF(text, first) __attribute__((format(printf, text, first)))
#else
#define LIKE_PRINTF(text, first)
#endif

static void clear_failure(session *s) {
    s->status = CLINFER_OK;
    s->error[0] = '\0';
}

/* Adds to the error's text. */
LIKE_PRINTF(2, 3) static bool explain(session *s, const char *format, ...) {
    const size_t length = strlen(s->error);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(s->error + length, sizeof s->error - length, format, arguments);
    va_end(arguments);
    return false;
}

/* The first failure of a call is the one that it reports. */
LIKE_PRINTF(3, 4) static bool fail(session *s, clinfer_status status, const char *format, ...) {
    if (s->status != CLINFER_OK) return false;
    va_list arguments;
    va_start(arguments, format);
    s->status = status;
    vsnprintf(s->error, sizeof s->error, format, arguments);
    va_end(arguments);
    return false;
}

static void explain_shape(session *s, const tensor *x) {
    explain(s, "[");
    for (int axis = 0; axis < x->rank; axis++) explain(s, "%s%" PRId64, axis ? ", " : "", x->shape[axis]);
    explain(s, "]");
}

/* Takes what a function of OpenCL's returned. */
static bool succeeded(session *s, int32_t code, const char *function) {
    if (code == 0) return true;
    if (code == OCL_ALLOCATION_FAILURE || code == OCL_OUT_OF_HOST_MEMORY)
        return fail(s, CLINFER_OUT_OF_MEMORY, "%s ran out of memory (OpenCL error %d)", function, (int)code);
    return fail(s, CLINFER_DEVICE_FAILED, "%s failed with OpenCL error %d%s", function, (int)code,
                code == OCL_OUT_OF_RESOURCES ? ": the device is out of resources" : "");
}
#define CALL(s, function, ...) succeeded(s, (s)->cl.function(__VA_ARGS__), "cl" #function)

static bool allocated(session *s, const void *memory) {
    return memory || fail(s, CLINFER_OUT_OF_MEMORY, "the host is out of memory");
}

/* Points `pointer` at `count` zeroed elements, unless it has them already. */
#define ENSURE(s, pointer, type, count)                                                                                \
    ((pointer) || allocated(s, (pointer) = (type *)calloc((size_t)(count) + 1, sizeof(type))))

static int64_t number_of(const loaded *x, formula size) {
    return size < F(MOST_FORMULAS) ? x->numbers[size - F(0)] : size;
}

static size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

static size_t larger(size_t a, size_t b) {
    return a > b ? a : b;
}

#endif

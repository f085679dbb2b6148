/* Finds a device that has what the model needs, or takes the application's. */
#ifndef CLINFER_DEVICE_H
#define CLINFER_DEVICE_H

#include <ctype.h>

#include "session.h"

#define MOST_DEVICES 64 /* of one platform or context */

/* 0 if the device does not say. A narrower answer fills the first bytes. */
static uint64_t device_number(const session *s, ocl_device id, uint32_t field) {
    uint64_t number = 0;
    return s->cl.GetDeviceInfo(id, field, sizeof number, &number, NULL) == 0 ? number : 0;
}

static bool has_word(const char *words, const char *word, size_t length) {
    while (*(words += strspn(words, " \t\n"))) {
        const size_t own = strcspn(words, " \t\n");
        if (own == length && memcmp(words, word, length) == 0) return true;
        words += own;
    }
    return false;
}

/* The first of the `wanted` words that is not among `words`, or NULL. */
static const char *missing_word(const char *words, const char *wanted) {
    for (; *wanted; wanted += strcspn(wanted, " ") + 1)
        if (!has_word(words, wanted, strcspn(wanted, " "))) return wanted;
    return NULL;
}

static const char *missing_extension(const session *s, ocl_device id, const char *wanted) {
    size_t size = 0;
    s->cl.GetDeviceInfo(id, OCL_DEVICE_EXTENSIONS, 0, NULL, &size);
    char *words = (char *)calloc(size + 1, 1);
    if (words) s->cl.GetDeviceInfo(id, OCL_DEVICE_EXTENSIONS, size, words, NULL);
    const char *missing = missing_word(words ? words : "", wanted);
    free(words);
    return missing;
}

static const char *missing_cpu_flag(const char *wanted) {
    char line[8192];
    FILE *file = *wanted ? fopen("/proc/cpuinfo", "r") : NULL;
    bool found = false;
    while (file && !found && fgets(line, sizeof line, file))
        found = !strncmp(line, "flags", 5) || !strncmp(line, "Features", 8);
    if (file) fclose(file);
    return missing_word(found ? line : "", wanted);
}

/* Whatever the case. */
static bool mentions(const char *text, const char *part) {
    for (; *text; text++) {
        size_t at = 0;
        while (part[at] && tolower((unsigned char)text[at]) == tolower((unsigned char)part[at])) at++;
        if (!part[at]) return true;
    }
    return false;
}

static void describe_device(const session *s, ocl_device id, device_info *d) {
    ocl_platform platform = NULL;
    memset(d, 0, sizeof *d);
    d->id = id;
    s->cl.GetDeviceInfo(id, OCL_DEVICE_PLATFORM, sizeof platform, &platform, NULL);
    s->cl.GetDeviceInfo(id, OCL_DEVICE_NAME, sizeof d->name - 1, d->name, NULL);
    s->cl.GetDeviceInfo(id, OCL_DRIVER_VERSION, sizeof d->driver - 1, d->driver, NULL);
    s->cl.GetPlatformInfo(platform, OCL_PLATFORM_NAME, sizeof d->platform - 1, d->platform, NULL);
    s->cl.GetPlatformInfo(platform, OCL_PLATFORM_VERSION, sizeof d->platform_version - 1, d->platform_version, NULL);
    d->type = device_number(s, id, OCL_DEVICE_TYPE);
    d->max_allocation = device_number(s, id, OCL_DEVICE_MAX_ALLOCATION);
    if (d->max_allocation > SIZE_MAX / 2) d->max_allocation = SIZE_MAX / 2;
    if (s->model->needs.buffer_images)
        d->max_allocation = smaller((size_t)d->max_allocation / ROW_BYTES, IMAGE_ROW / 2) * ROW_BYTES;
    d->local_memory = device_number(s, id, OCL_DEVICE_LOCAL_MEMORY);
    d->compute_units = (uint32_t)device_number(s, id, OCL_DEVICE_COMPUTE_UNITS);
    d->shares_host_memory = d->type & OCL_TYPE_CPU || device_number(s, id, OCL_DEVICE_UNIFIED_MEMORY);
    d->rounds_division = device_number(s, id, OCL_DEVICE_SINGLE_FP_CONFIG) & OCL_FP_CORRECTLY_ROUNDED;

    const bool is_pocl = mentions(d->platform, "Portable Computing Language");
    d->is_pocl_cpu = is_pocl && d->type & OCL_TYPE_CPU;
    if (!is_pocl && !missing_extension(s, id, "cl_nv_device_attribute_query "))
        d->compute_capability = (int)(10 * device_number(s, id, OCL_DEVICE_CAPABILITY_MAJOR_NV) +
                                      device_number(s, id, OCL_DEVICE_CAPABILITY_MINOR_NV));
}

/* Whether the driver's version begins with one of some numbers, each followed by a space. */
static bool driver_is_among(const device_info *d, const char *versions) {
    for (; *versions; versions += strcspn(versions, " ") + 1) {
        const size_t length = strcspn(versions, " ");
        if (strncmp(d->driver, versions, length) == 0 && !isdigit((unsigned char)d->driver[length])) return true;
    }
    return false;
}

/* On a CPU with AVX-512 that its LLVM does not know, PoCL's own functions garble wide vectors. Its name tells. */
static bool has_narrow_library(const session *s, const device_info *d) {
    const char *zen = strstr(d->name, "-znver");
    const bool is_known = strstr(d->name, "lake") || strstr(d->name, "rapids") || (zen && zen[6] >= '4');
    return d->is_pocl_cpu && !is_known && device_number(s, d->id, OCL_DEVICE_VECTOR_WIDTH) > 8;
}

static bool lacks_long_integers(const session *s, ocl_device id) {
    char profile[64] = "";
    s->cl.GetDeviceInfo(id, OCL_DEVICE_PROFILE, sizeof profile - 1, profile, NULL);
    return strcmp(profile, "EMBEDDED_PROFILE") == 0 && missing_extension(s, id, "cles_khr_int64 ");
}

/* Whether it lacks something that the model needs, which is then named in `text`. */
static bool lacks_something(const session *s, const device_info *d, char *text, size_t room) {
    const requirements *needs = &s->model->needs;
    const int capability = needs->compute_capability;
    const char *word;
    if (needs->pocl && !d->is_pocl_cpu) return snprintf(text, room, "the extensions of PoCL's compiler for CPUs");
    if (d->compute_capability < capability || (needs->exact_capability && d->compute_capability != capability))
        return snprintf(text, room, "NVIDIA's compute capability %d.%d", capability / 10, capability % 10);
    if ((word = missing_extension(s, d->id, needs->extensions)) || (word = missing_cpu_flag(needs->cpu_flags)))
        return snprintf(text, room, "%.*s", (int)strcspn(word, " "), word);
    if (needs->wide_functions && has_narrow_library(s, d)) return snprintf(text, room, "a PoCL that knows this CPU");
    if (needs->tried_there && !strstr(needs->compiled_for, d->name))
        return snprintf(text, room, "a trial of %s", needs->tried_there);
    if (needs->long_integers && lacks_long_integers(s, d->id)) return snprintf(text, room, "64-bit integers");
    if (device_number(s, d->id, OCL_DEVICE_MAX_GROUP_SIZE) < (uint64_t)needs->group_size)
        return snprintf(text, room, "work-groups of %d items", needs->group_size);
    if (!needs->exact_capability && d->local_memory < (uint64_t)needs->local_memory)
        return snprintf(text, room, "%" PRId64 " bytes of local memory", needs->local_memory);
    if (needs->image_size && (!device_number(s, d->id, OCL_DEVICE_IMAGE_SUPPORT) ||
                              device_number(s, d->id, OCL_DEVICE_IMAGE_WIDTH) < (uint64_t)needs->image_size ||
                              device_number(s, d->id, OCL_DEVICE_IMAGE_HEIGHT) < (uint64_t)needs->image_size))
        return snprintf(text, room, "images of %d by %d pixels", needs->image_size, needs->image_size);
    return false;
}

static bool is_asked_for(const device_info *d, const char *wanted) {
    if (!wanted || strcmp(wanted, "auto") == 0) return true;
    if (strcmp(wanted, "gpu") == 0) return d->type & OCL_TYPE_GPU;
    if (strcmp(wanted, "cpu") == 0) return d->type & OCL_TYPE_CPU;
    return mentions(d->name, wanted) || mentions(d->platform, wanted) || mentions(d->platform_version, wanted);
}

/* First the device that the model was compiled for, then a GPU. */
static int merit(const session *s, const device_info *d) {
    return !d->id ? 0 : strstr(s->model->needs.compiled_for, d->name) ? 3 : d->type & OCL_TYPE_GPU ? 2 : 1;
}

/* Takes the device if it is the best so far. If it will not do, the error's text gains the reason. */
static void consider_device(session *s, ocl_device id, const char *wanted) {
    device_info d;
    char lacking[128];
    describe_device(s, id, &d);
    if (!is_asked_for(&d, wanted))
        explain(s, "; %s is not \"%s\"", d.name, wanted);
    else if (lacks_something(s, &d, lacking, sizeof lacking))
        explain(s, "; %s lacks %s", d.name, lacking);
    else if (merit(s, &d) > merit(s, &s->device))
        s->device = d;
}

static bool consider_platforms(session *s, const char *wanted) {
    ocl_platform platforms[MOST_DEVICES];
    uint32_t platform_count = 0;
    bool any = false;
    if (s->cl.GetPlatformIDs(MOST_DEVICES, platforms, &platform_count) != 0) return false;
    for (size_t at = 0; at < smaller(platform_count, MOST_DEVICES); at++) {
        ocl_device ids[MOST_DEVICES];
        uint32_t count = 0;
        if (s->cl.GetDeviceIDs(platforms[at], OCL_ALL_DEVICES, MOST_DEVICES, ids, &count) != 0) continue;
        for (size_t each = 0; each < smaller(count, MOST_DEVICES); each++, any = true)
            consider_device(s, ids[each], wanted);
    }
    return any;
}

static bool load_library(session *s, const char *name) {
    fail(s, CLINFER_NO_DEVICE, "no OpenCL library could be opened");
    for (int at = 0; at < (name ? 1 : COUNT(usual_libraries)) && !s->cl.library; at++) {
        const char *tried = name ? name : usual_libraries[at], *problem = open_library(&s->cl, tried);
        if (problem && strstr(problem, tried))
            explain(s, "; %s", problem);
        else if (problem)
            explain(s, "; %s: %s", tried, problem);
    }
    if (s->cl.library) clear_failure(s);
    return s->cl.library;
}

/* Takes the application's context and queue, and tells which devices they offer. */
static bool adopt_context(session *s, const clinfer_options *options, ocl_device *ids, size_t *size) {
    ocl_context context = options->context;
    uint64_t properties = 0;
    if (options->queue) {
        if (!CALL(s, GetCommandQueueInfo, options->queue, OCL_QUEUE_CONTEXT, sizeof context, &context, NULL) ||
            !CALL(s, GetCommandQueueInfo, options->queue, OCL_QUEUE_DEVICE, sizeof *ids, ids, size) ||
            !CALL(s, GetCommandQueueInfo, options->queue, OCL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL))
            return false;
        if (options->context && options->context != context)
            return fail(s, CLINFER_BAD_ARGUMENT, "the queue belongs to another context");
        if (properties & OCL_QUEUE_OUT_OF_ORDER)
            return fail(s, CLINFER_BAD_ARGUMENT, "the queue must run its commands in order");
        if (!CALL(s, RetainCommandQueue, options->queue)) return false;
        s->queue = options->queue;
    } else if (!CALL(s, GetContextInfo, context, OCL_CONTEXT_DEVICES, MOST_DEVICES * sizeof *ids, ids, size)) {
        return false;
    }
    if (!CALL(s, RetainContext, context)) return false;
    s->context = context;
    return s->shares_context = true;
}

static bool open_device(session *s, const clinfer_options *options) {
    ocl_device offered[MOST_DEVICES];
    size_t size = 0;
    int32_t code = 0;
    if (!load_library(s, options->library)) return false;
    if ((options->context || options->queue) && !adopt_context(s, options, offered, &size)) return false;

    fail(s, CLINFER_NO_DEVICE, "no device can run the model, which was compiled for %s", s->model->needs.compiled_for);
    for (size_t at = 0; at < size / sizeof *offered; at++) consider_device(s, offered[at], options->device);
    if (!s->shares_context && !consider_platforms(s, options->device)) explain(s, "; the OpenCL library lists none");
    if (!s->device.id) return false;
    clear_failure(s);

    if (!s->context) {
        ocl_platform platform = NULL;
        s->cl.GetDeviceInfo(s->device.id, OCL_DEVICE_PLATFORM, sizeof platform, &platform, NULL);
        const intptr_t properties[] = {OCL_CONTEXT_PLATFORM, (intptr_t)platform, 0};
        s->context = s->cl.CreateContext(properties, 1, &s->device.id, NULL, NULL, &code);
        if (!succeeded(s, code, "clCreateContext")) return false;
    }
    if (!s->queue) s->queue = s->cl.CreateCommandQueue(s->context, s->device.id, 0, &code);
    return succeeded(s, code, "clCreateCommandQueue");
}

#endif

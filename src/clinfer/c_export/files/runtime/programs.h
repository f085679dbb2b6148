/* Builds programs, and keeps their binaries in the application's folder.
 * A driver may crash on a damaged binary, or give wrong results from a stale one. So a binary's name follows from all
 * that went into it, it has a checksum, and it appears under its name only when it is whole. */
#ifndef CLINFER_PROGRAMS_H
#define CLINFER_PROGRAMS_H

#include <unistd.h>

#include "device.h"

#define HASH_START UINT64_C(0xCBF29CE484222325)
#define LONGEST_PATH 4096

typedef struct {
    uint64_t key, size, checksum;
} binary_header;

/* FNV-1a. */
static uint64_t hashed(uint64_t hash, const void *bytes, size_t size) {
    for (size_t at = 0; at < size; at++) hash = (hash ^ ((const unsigned char *)bytes)[at]) * UINT64_C(0x100000001B3);
    return hash;
}

/* GPUs divide approximately unless told otherwise, which would move values across rounding steps. */
#define ROUNDED_DIVISION " -cl-fp32-correctly-rounded-divide-sqrt"
static const char *build_options(const session *s, const program_source *source) {
    if (source->is_opencl_c_3)
        return s->device.rounds_division ? "-w -cl-std=CL3.0" ROUNDED_DIVISION : "-w -cl-std=CL3.0";
    return s->device.rounds_division ? "-w" ROUNDED_DIVISION : "-w";
}

static uint64_t program_key(const session *s, const program_source *source) {
    const device_info *d = &s->device;
    const char *const circumstances[] = {build_options(s, source), d->name, d->driver, d->platform_version};
    uint64_t hash = HASH_START;
    for (int at = 0; at < COUNT(circumstances); at++)
        hash = hashed(hash, circumstances[at], strlen(circumstances[at]) + 1);
    for (int at = 0; at < source->piece_count; at++)
        hash = hashed(hash, source->pieces[at], strlen(source->pieces[at]));
    return hash;
}

static void binary_path(const session *s, uint64_t key, char path[LONGEST_PATH]) {
    snprintf(path, LONGEST_PATH, "%s/%016" PRIx64 ".bin", s->cache_folder, key);
}

static bool use_cache_folder(session *s, const char *folder) {
    char path[LONGEST_PATH];
    if (!folder) return true;
    snprintf(path, sizeof path, "%s/.", folder);
    if (!*folder || strlen(folder) > LONGEST_PATH - 128 || access(path, F_OK) != 0)
        return fail(s, CLINFER_BAD_ARGUMENT, "there is no folder %s to keep programs in", folder);
    return ENSURE(s, s->cache_folder, char, strlen(folder)) && memcpy(s->cache_folder, folder, strlen(folder));
}

/* NULL if the driver refuses it. */
static ocl_program from_binary(session *s, const unsigned char *binary, size_t size, const char *options) {
    ocl_program program = s->cl.CreateProgramWithBinary(s->context, 1, &s->device.id, &size, &binary, NULL, NULL);
    if (!program || s->cl.BuildProgram(program, 1, &s->device.id, options, NULL, NULL) == 0) return program;
    s->cl.ReleaseProgram(program);
    return NULL;
}

/* NULL unless the folder has a sound binary that the driver takes. */
static ocl_program load_binary(session *s, uint64_t key, const char *options) {
    char path[LONGEST_PATH];
    binary_path(s, key, path);
    FILE *file = fopen(path, "rb");
    if (!file) return NULL;

    binary_header header;
    const long length = fseek(file, 0, SEEK_END) == 0 ? ftell(file) : 0;
    rewind(file);
    const bool fits = fread(&header, sizeof header, 1, file) == 1 && header.key == key && header.size > 0 &&
                      header.size == (uint64_t)length - sizeof header;
    const size_t size = fits ? (size_t)header.size : 0;
    unsigned char *binary = fits ? (unsigned char *)malloc(size) : NULL;
    ocl_program program = NULL;
    if (binary && fread(binary, 1, size, file) == size && hashed(HASH_START, binary, size) == header.checksum)
        program = from_binary(s, binary, size, options);
    free(binary);
    fclose(file);
    return program;
}

static void write_binary(const session *s, uint64_t key, const unsigned char *binary, size_t size) {
    const binary_header header = {key, size, hashed(HASH_START, binary, size)};
    char path[LONGEST_PATH], draft[LONGEST_PATH + 64];
    binary_path(s, key, path);
    snprintf(draft, sizeof draft, "%s.%ld-%" PRIxPTR, path, (long)getpid(), (uintptr_t)s);
    FILE *file = fopen(draft, "wb");
    if (!file) return;
    const bool written = fwrite(&header, sizeof header, 1, file) == 1 && fwrite(binary, 1, size, file) == size;
    if (fclose(file) != 0 || !written || rename(draft, path) != 0) remove(draft);
}

/* For the caller to free, with a zero after it. NULL if there is none. A program has one for each of its devices. */
static unsigned char *binary_of(const session *s, ocl_program program, size_t *size) {
    ocl_device ids[MOST_DEVICES];
    size_t sizes[MOST_DEVICES] = {0}, length = 0;
    unsigned char *binaries[MOST_DEVICES] = {NULL}, *own = NULL;
    if (s->cl.GetProgramInfo(program, OCL_PROGRAM_DEVICES, sizeof ids, ids, &length) != 0) return NULL;
    const size_t count = length / sizeof *ids;
    bool ok = !s->cl.GetProgramInfo(program, OCL_PROGRAM_BINARY_SIZES, count * sizeof *sizes, sizes, NULL);
    for (size_t at = 0; ok && at < count; at++) ok = (binaries[at] = (unsigned char *)calloc(sizes[at] + 1, 1)) != NULL;
    ok = ok && !s->cl.GetProgramInfo(program, OCL_PROGRAM_BINARIES, count * sizeof *binaries, binaries, NULL);
    for (size_t at = 0; at < count; at++) {
        if (ok && !own && ids[at] == s->device.id && sizes[at]) {
            own = binaries[at];
            *size = sizes[at];
        } else {
            free(binaries[at]);
        }
    }
    return own;
}

/* A failure only costs time at the next start. */
static void save_binary(const session *s, const built_program *program) {
    size_t size = 0;
    unsigned char *binary = binary_of(s, program->handle, &size);
    if (binary) write_binary(s, program->key, binary, size);
    free(binary);
}

/* It comes after a run, since a driver may finish compiling only at the first launch. */
static void save_programs(session *s) {
    for (int at = 0; at < s->model->program_count; at++) {
        if (s->programs[at].unsaved) save_binary(s, &s->programs[at]);
        s->programs[at].unsaved = false;
    }
    s->has_unsaved = false;
}

static bool source_has(const program_source *source, const char *words) {
    for (int at = 0; at < source->piece_count; at++)
        if (strstr(source->pieces[at], words)) return true;
    return false;
}

static void save_later(session *s, int number) {
    const program_source *source = &s->model->programs[number];
    bool can = s->cache_folder != NULL;
    /* PoCL 5 and 6 crash when asked for the binary of a kernel with assembly in its own body. */
    if (s->device.is_pocl_cpu && driver_is_among(&s->device, "5 6 ") && strcmp(source->kernel, "help_chain") != 0)
        can = can && !source_has(source, "__asm__");
    s->has_unsaved |= s->programs[number].unsaved = can;
}

static bool explain_build(session *s, ocl_program program, const char *kernel) {
    size_t size = 0;
    s->cl.GetProgramBuildInfo(program, s->device.id, OCL_PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *log = (char *)calloc(size + 1, 1);
    if (log) s->cl.GetProgramBuildInfo(program, s->device.id, OCL_PROGRAM_BUILD_LOG, size, log, NULL);
    explain(s, ": %s cannot build the kernel %s\n%s", s->device.name, kernel, log ? log : "");
    free(log);
    return false;
}

/* NVIDIA's compiler builds for sm_90, which refuses Hopper's own instructions. So the source hides them in comments,
 * behind a trap. The binary is PTX text, and is built again for sm_90a without either. */
#define HIDDEN "//sm_90a "
#define TRAP "trap; // until it is retargeted"
#define PLAIN_TARGET ".target sm_90"

static void blank_out(char *text, const char *words) {
    for (char *at = strstr(text, words); at; at = strstr(at, words)) memset(at, ' ', strlen(words));
}

/* It takes the place of the program. NULL after a failure. */
static ocl_program retargeted(session *s, ocl_program program, const program_source *source) {
    size_t size = 0;
    char *plain = (char *)binary_of(s, program, &size), *ptx = plain ? (char *)malloc(size + 2) : NULL;
    const char *target = ptx ? strstr(plain, PLAIN_TARGET) : NULL;
    s->cl.ReleaseProgram(program);
    program = NULL;
    if (target) {
        const size_t head = (size_t)(target - plain) + strlen(PLAIN_TARGET);
        memcpy(ptx, plain, head);
        ptx[head] = 'a';
        memcpy(ptx + head + 1, plain + head, size + 1 - head);
        blank_out(ptx, HIDDEN);
        blank_out(ptx, TRAP);
        program = from_binary(s, (unsigned char *)ptx, size + 1, build_options(s, source));
    }
    free(plain);
    free(ptx);
    if (!program) fail(s, CLINFER_DEVICE_FAILED, "%s cannot build %s for sm_90a", s->device.name, source->kernel);
    return program;
}

/* NULL after a failure. */
static ocl_program compile(session *s, const program_source *source) {
    int32_t code = 0;
    ocl_program program =
        s->cl.CreateProgramWithSource(s->context, (uint32_t)source->piece_count, source->pieces, NULL, &code);
    if (!succeeded(s, code, "clCreateProgramWithSource")) return NULL;
    if (CALL(s, BuildProgram, program, 1, &s->device.id, build_options(s, source), NULL, NULL))
        return source_has(source, HIDDEN) ? retargeted(s, program, source) : program;
    explain_build(s, program, source->kernel);
    s->cl.ReleaseProgram(program);
    return NULL;
}

/* Gives `*kernel` a kernel of one of the model's programs, unless it has one. */
static bool make_kernel(session *s, int number, ocl_kernel *kernel) {
    const program_source *source = &s->model->programs[number];
    built_program *program = &s->programs[number];
    int32_t code = 0;
    if (*kernel) return true;
    s->undisturbed = NULL;
    if (!program->handle && s->cache_folder) {
        program->key = program_key(s, source);
        program->handle = load_binary(s, program->key, build_options(s, source));
        program->checked = program->handle != NULL;
    }
    if (!program->handle) {
        program->handle = compile(s, source);
        if (!program->handle) return false;
        if (strcmp(source->kernel, "run_chain") != 0) save_later(s, number); /* That waits for its check. */
    }
    *kernel = s->cl.CreateKernel(program->handle, source->kernel, &code);
    return succeeded(s, code, "clCreateKernel");
}

#define SET_ARGUMENT(s, kernel, index, value) CALL(s, SetKernelArg, kernel, (uint32_t)(index), sizeof(value), &(value))

#endif

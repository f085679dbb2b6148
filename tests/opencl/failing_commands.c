// Preloaded before the loader, it makes one command fail after it was queued. The command does nothing, its event ends
// with CL_OUT_OF_RESOURCES, and all else succeeds, clFinish and later commands included.
#include <dlfcn.h>
#include <stddef.h>
#include <stdlib.h>

// How many commands succeed before the one that fails. Negative: none fails.
int countdown = -1;

#define REAL(name) ((__typeof__(&name))dlsym(dlopen(getenv("REAL_LOADER"), RTLD_LAZY), #name))
#define WAITING unsigned waiting, void* list, void** event

int clGetCommandQueueInfo(void* queue, unsigned name, size_t room, void* answer, size_t* size);
void* clCreateUserEvent(void* context, int* status);
int clSetUserEventStatus(void* event, int status);

static int fails(void* queue, void** event) {
    if (countdown < 0 || countdown-- > 0) return 0;
    void* context;
    REAL(clGetCommandQueueInfo)(queue, 0x1090, sizeof context, &context, NULL);
    *event = REAL(clCreateUserEvent)(context, NULL);
    REAL(clSetUserEventStatus)(*event, -5);
    return 1;
}

#define COMMAND(name, ...) return fails(queue, event) ? 0 : REAL(name)(queue, __VA_ARGS__, waiting, list, event)

int clEnqueueNDRangeKernel(void* queue, void* kernel, unsigned rank, void* offset, void* items, void* group, WAITING) {
    COMMAND(clEnqueueNDRangeKernel, kernel, rank, offset, items, group);
}

int clEnqueueReadBuffer(void* queue, void* buffer, unsigned blocking, size_t at, size_t size, void* host, WAITING) {
    COMMAND(clEnqueueReadBuffer, buffer, blocking, at, size, host);
}

int clEnqueueWriteBuffer(void* queue, void* buffer, unsigned blocking, size_t at, size_t size, void* host, WAITING) {
    COMMAND(clEnqueueWriteBuffer, buffer, blocking, at, size, host);
}

int clEnqueueCopyBuffer(void* queue, void* source, void* target, size_t from, size_t to, size_t size, WAITING) {
    COMMAND(clEnqueueCopyBuffer, source, target, from, to, size);
}

int clEnqueueFillBuffer(void* queue, void* buffer, void* pattern, size_t width, size_t at, size_t size, WAITING) {
    COMMAND(clEnqueueFillBuffer, buffer, pattern, width, at, size);
}

// These two are carried out all the same, so that the driver's count of mappings stays right.
void* clEnqueueMapBuffer(
    void* queue, void* buffer, unsigned blocking, size_t flags, size_t at, size_t size, WAITING, int* status
) {
    void** own = fails(queue, event) ? NULL : event;
    return REAL(clEnqueueMapBuffer)(queue, buffer, blocking, flags, at, size, waiting, list, own, status);
}

int clEnqueueUnmapMemObject(void* queue, void* buffer, void* host, WAITING) {
    return REAL(clEnqueueUnmapMemObject)(queue, buffer, host, waiting, list, fails(queue, event) ? NULL : event);
}

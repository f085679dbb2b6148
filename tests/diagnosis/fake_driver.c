// The least that an OpenCL loader takes for a driver: one platform called NAME, with no device.
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int describe(void* platform, unsigned field, size_t room, char* text, size_t* size) {
    const char* answer = field == 0x0901 ? "OpenCL 3.0 fake" : field == 0x0904 ? "cl_khr_icd" : NAME;
    if (size) *size = strlen(answer) + 1;
    if (text) snprintf(text, room, "%s", answer);
    return 0;
}

static int no_devices(void* platform, unsigned long type, unsigned room, void** devices, unsigned* count) {
    if (count) *count = 0;
    return -1;
}

static void* functions[256] = {0, describe, no_devices};
static void** platform = functions;

static int list(unsigned room, void** platforms, unsigned* count) {
    ON_LISTING;
    if (platforms) platforms[0] = &platform;
    if (count) *count = 1;
    return 0;
}

void* clGetExtensionFunctionAddress(const char* name) {
    if (!strcmp(name, "clIcdGetPlatformIDsKHR")) return list;
    return strcmp(name, "clGetPlatformInfo") ? 0 : describe;
}

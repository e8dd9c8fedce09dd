/* libcuda's contexts. A context is its device's number plus one. STAND_IN_CUDA_ERROR is cuInit's result.
 * STAND_IN_CUDA_ORDER is how CUDA lists the devices, by the first six digits of their UUIDs: "ab0100,cd0001". */
#include "stand_in.h"

enum { SUCCESS, NOT_INITIALIZED = 3, INVALID_CONTEXT = 201, ILLEGAL_ADDRESS = 700 };

static int ready;
static __thread long stack[8], depth;

int cuInit(unsigned flags) {
    logged("cuInit", flags);
    ready = 1;
    return atoi(setting("STAND_IN_CUDA_ERROR"));
}

int cuGetErrorString(int code, const char **text) { return *text = "the stand-in is unwell", SUCCESS; }
int cuDeviceGet(int *device, int index) { return *device = index, ready ? SUCCESS : NOT_INITIALIZED; }
int cuDeviceGetCount(int *count) {
    *count = (strlen(setting("STAND_IN_CUDA_ORDER")) + 1) / 7;
    return *count ? SUCCESS : NOT_INITIALIZED;
}

int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
    memcpy(uuid, "...\0\x11\x11\x22\x22\x33\x33\x44\x44\x44\x44\x44\x44", 16);
    return sscanf(setting("STAND_IN_CUDA_ORDER") + 7 * device, "%2hhx%2hhx%2hhx", uuid, uuid + 1, uuid + 2) != 3;
}

int cuDevicePrimaryCtxRetain(long *context, int device) { return *context = device + 1, SUCCESS; }
int cuCtxSetCurrent(long context) { return stack[depth] = context, logged("cuCtxSetCurrent", context - 1); }
int cuCtxGetCurrent(long *context) { return *context = stack[depth], SUCCESS; }
int cuCtxGetDevice(int *device) { return *device = stack[depth] - 1, stack[depth] ? SUCCESS : INVALID_CONTEXT; }
int cuCtxPushCurrent_v2(long context) { return stack[++depth] = context, SUCCESS; }
int cuCtxPopCurrent_v2(long *context) { return *context = stack[depth--], SUCCESS; }

/* STAND_IN_CUDA_WORK makes the queued work "endless" or "faulty". */
int cuCtxSynchronize(void) {
    while (!strcmp(setting("STAND_IN_CUDA_WORK"), "endless")) pause();
    if (!strcmp(setting("STAND_IN_CUDA_WORK"), "faulty")) return ILLEGAL_ADDRESS;
    return stack[depth] ? logged("cuCtxSynchronize", stack[depth] - 1) : INVALID_CONTEXT;
}

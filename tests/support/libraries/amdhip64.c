/* HIP's runtime, for STAND_IN_DEVICES devices. Each copy of it has its own current device in each thread. */
#include "../drivers/stand_in.h"
#include "core.h"

enum { SUCCESS, INVALID_DEVICE = 101 };

static __thread int current;

const char *hipGetErrorString(int code) { return code == INVALID_DEVICE ? "invalid device ordinal" : "unknown error"; }
int hipGetDevice(int *device) { return *device = current, SUCCESS; }
int hipDeviceSynchronize(void) { return logged("hipDeviceSynchronize", current); }

int hipSetDevice(int device) {
    if (device >= atoi(setting("STAND_IN_DEVICES"))) return INVALID_DEVICE;
    return logged("hipSetDevice", current = device);
}

int hipMalloc(void **address, size_t bytes) {
    uintptr_t marks = CORE_DEVICE_BIT | CORE_UNOWNED_BIT | (uintptr_t)current << CORE_INDEX_SHIFT;
    return *address = (void *)((uintptr_t)malloc(bytes) | marks), SUCCESS;
}

int hipFree(void *address) { return free(core_host(address)), SUCCESS; }
int hipMemcpyHtoD(void *to, void *from, size_t bytes) { return memcpy(core_host(to), from, bytes), SUCCESS; }
int hipMemcpyDtoH(void *to, void *from, size_t bytes) { return memcpy(to, core_host(from), bytes), SUCCESS; }

/* All of libxpurt that dlaunch and BKCL use: the driver's stand-in, and memory. */
#include "../drivers/xpurt.c"

#include "core.h"

int xpu_current_device(int *device) { return *device = current, 0; }

int xpu_malloc(void **address, uint64_t bytes, int kind) {
    uintptr_t marks = CORE_DEVICE_BIT | CORE_UNOWNED_BIT | (uintptr_t)current << CORE_INDEX_SHIFT;
    *address = (void *)((uintptr_t)malloc(bytes) | marks);
    return kind;
}

int xpu_free(void *address) { return free(core_host(address)), 0; }

/* The wrong direction faults, as a device's address does on the host. */
int xpu_memcpy(void *to, const void *from, uint64_t bytes, int to_device) {
    memcpy(to_device ? core_host(to) : to, to_device ? from : core_host(from), bytes);
    return 0;
}

/* The memory calls of libxpurt, for the stand-in in support/drivers/xpurt.c. */
#include "core.h"

void *stand_in_allocation;

int xpu_malloc(void **address, uint64_t bytes, int kind) {
    *address = stand_in_allocation = (void *)((uintptr_t)malloc(bytes) | CORE_DEVICE_BIT);
    return kind;
}

int xpu_free(void *address) { return free(core_host(address)), 0; }

/* The wrong direction faults, as a device's address does on the host. */
int xpu_memcpy(void *to, const void *from, uint64_t bytes, int to_device) {
    memcpy(to_device ? core_host(to) : to, to_device ? from : core_host(from), bytes);
    return 0;
}

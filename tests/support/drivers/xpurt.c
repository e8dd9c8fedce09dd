/* libxpurt, with STAND_IN_XPUS devices. A negative number is an error's code. */
#include "stand_in.h"

static __thread int current;

int xpu_device_count(int *count) {
    *count = atoi(setting("STAND_IN_XPUS"));
    printf("a banner, as runtimes print");
    logged("xpu_device_count", *count);
    return *count < 0 ? -*count : 0;
}

int xpu_set_device(int device) { return logged("xpu_set_device", current = device); }
int xpu_wait(void *stream) { return logged("xpu_wait", current); }

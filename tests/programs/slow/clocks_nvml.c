/* The calls of NVML that tell of a GPU's clock. The second GPU is hot, and runs at half speed. */
#include "nvml_stand_in.h"
int nvmlDeviceGetMaxClockInfo(Handle gpu, int kind, unsigned *clock) { return *clock = 1980, SUCCESS; }
int nvmlDeviceGetClockInfo(Handle gpu, int kind, unsigned *clock) { return *clock = gpu_of(gpu) == 1 ? 990 : 1980, SUCCESS; }
int nvmlDeviceGetCurrentClocksEventReasons(Handle gpu, unsigned long long *bits) {
    return *bits = gpu_of(gpu) == 1 ? 0x20 : 0, SUCCESS;
}

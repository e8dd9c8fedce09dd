/* The calls of NVML that tell how a GPU fares. */
#include "nvml_stand_in.h"
typedef unsigned long long Count;
/* STAND_IN_FAULT is "ECC THROTTLE HELD_GIB PENDING FAILED", and applies to the second GPU. */
static Count fault(Handle gpu, int which) {
    Count all[5] = {0};
    if (gpu_of(gpu) == 1)
        sscanf(setting("STAND_IN_FAULT"), "%llu %llu %llu %llu %llu", all, all+1, all+2, all+3, all+4);
    return all[which];
}
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return strcpy(text, "580.1"), SUCCESS; }
int nvmlDeviceGetTotalEccErrors(Handle gpu, int uncorrected, int ever, Count *count) {
    return *count = uncorrected && !ever ? fault(gpu, 0) : 99, SUCCESS;
}
int nvmlDeviceGetCurrentClocksThrottleReasons(Handle gpu, Count *bits) { return *bits = fault(gpu, 1), 0; }
int nvmlDeviceGetMemoryInfo(Handle gpu, Count *memory) {
    return memory[0] = 80ULL << 30, memory[2] = fault(gpu, 2) << 30, SUCCESS;
}
int nvmlDeviceGetRemappedRows(Handle gpu, int *fixed, int *unfixed, int *pending, int *failed) {
    return *pending = fault(gpu, 3), *failed = fault(gpu, 4), SUCCESS;
}

/* GPU n is (n + 1) * 10% busy and has n + 1 GiB in use. The pids in the file that STAND_IN_GPU_PROCESSES
 * names hold 5 MiB each, on GPU 1. */
#include "nvml_stand_in.h"

struct Process { unsigned pid; unsigned long long memory; unsigned gpu_instance, compute_instance; };

int nvmlDeviceGetUtilizationRates(Handle gpu, unsigned *rates) {
    return rates[0] = (gpu_of(gpu) + 1) * 10, SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Handle gpu, unsigned long long *memory) {
    return memory[2] = (gpu_of(gpu) + 1ULL) << 30, SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Handle gpu, unsigned *count, struct Process *processes) {
    FILE *table = gpu_of(gpu) == 1 ? fopen(setting("STAND_IN_GPU_PROCESSES"), "r") : NULL;
    unsigned room = *count, pid;
    for (*count = 0; table && fscanf(table, "%u", &pid) == 1; ++*count)
        if (*count < room) processes[*count] = (struct Process){pid, 5 << 20};
    if (table) fclose(table);
    return *count > room ? 7 /* INSUFFICIENT_SIZE */ : SUCCESS;
}

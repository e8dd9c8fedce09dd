/* libnvidia-ml. STAND_IN_GPUS has a letter for each GPU: w whole, s a smaller model, m in two MIG instances,
 * c in two compute instances of one GPU instance, e in MIG mode but empty, d denied by a cgroup, l lost.
 * STAND_IN_NVML_ERROR is the result of initialising, or -1 to hang. STAND_IN_DRIVER is the driver's version.
 * STAND_IN_PCI lists the GPUs' addresses, as "0000:3b:00.0,0000:5e:00.0"; without it they are 0000:a0:00.0,
 * 0000:a1:00.0 and so on. */
#include "nvml_stand_in.h"

static int users;

static char kind_of(unsigned gpu) { return setting("STAND_IN_GPUS")[gpu]; }

int nvmlInitWithFlags(unsigned flags) {
    int error = atoi(setting("STAND_IN_NVML_ERROR"));
    logged("nvmlInit", flags);
    while (error < 0) pause();
    users += !error;
    return error;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return logged("nvmlShutdown", --users); }
const char *nvmlErrorString(int code) { return "an error of the stand-in"; }

__attribute__((weak)) int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    return snprintf(text, size, "%s", setting("STAND_IN_DRIVER")) ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = strlen(setting("STAND_IN_GPUS"));
    return users ? SUCCESS : UNINITIALIZED;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, Handle *handle) {
    if (gpu >= strlen(setting("STAND_IN_GPUS"))) return INVALID_ARGUMENT;
    *handle = 0x10000 + (gpu << 8);
    return kind_of(gpu) == 'd' ? NO_PERMISSION : kind_of(gpu) == 'l' ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetName(Handle handle, char *name, unsigned size) {
    snprintf(name, size, "Stand-in GPU%s", instance_of(handle) ? " MIG 1g" : kind_of(gpu_of(handle)) == 's' ? " S" : "");
    return users ? SUCCESS : UNINITIALIZED;
}

int nvmlDeviceGetUUID(Handle handle, char *uuid, unsigned size) {
    unsigned instance = instance_of(handle);
    snprintf(uuid, size, "%s%02x%02x00-1111-2222-3333-444444444444", instance ? "MIG-cd" : "GPU-ab",
             gpu_of(handle), instance ? instance - 1 : 0);
    return users ? SUCCESS : UNINITIALIZED;
}

typedef struct {
    char legacy_id[16];
    unsigned domain, bus, device, model, subsystem;
    char id[32];
} PciInfo;

int nvmlDeviceGetPciInfo_v3(Handle handle, PciInfo *pci) {
    const char *given = setting("STAND_IN_PCI");
    if (instance_of(handle)) return INVALID_ARGUMENT;
    *pci = (PciInfo){.bus = 0xa0 + gpu_of(handle)};
    if (strlen(given) > 13 * gpu_of(handle))
        sscanf(given + 13 * gpu_of(handle), "%x:%x:%x", &pci->domain, &pci->bus, &pci->device);
    snprintf(pci->id, sizeof pci->id, "%08X:%02X:%02X.0", pci->domain, pci->bus, pci->device);
    return SUCCESS;
}

int nvmlDeviceGetMigMode(Handle handle, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return strchr("ws", kind_of(gpu_of(handle))) ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(Handle handle, unsigned *count) { return *count = 7, SUCCESS; }

int nvmlDeviceGetMigDeviceHandleByIndex(Handle gpu, unsigned slot, Handle *handle) {
    *handle = gpu + slot + 1;
    return strchr("mc", kind_of(gpu_of(gpu))) && slot < 2 ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(Handle handle, unsigned *id) {
    return *id = kind_of(gpu_of(handle)) == 'c' ? 1 : 4 + instance_of(handle), SUCCESS;
}

int nvmlDeviceGetComputeInstanceId(Handle handle, unsigned *id) { return *id = 0, SUCCESS; }

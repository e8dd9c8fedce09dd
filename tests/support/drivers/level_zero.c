/* Level Zero's loader. STAND_IN_INTEL has a letter for each GPU: d discrete, t of two tiles, i integrated.
 * It applies a ZE_AFFINITY_MASK of digits. A handle is 0x100 times the GPU's number from 1, plus its tile's. */
#include <stdint.h>

#include "stand_in.h"

typedef struct {
    int structure_type;
    void *next;
    int type;
    uint32_t vendor, device, flags, subdevice, clock;
    uint64_t largest_allocation;
    uint32_t contexts, priority, threads, simd_width, units, subslices, slices;
    uint64_t timer_resolution;
    uint32_t timestamp_bits, kernel_timestamp_bits;
    uint8_t uuid[16];
    char name[256];
} Properties;

int zeInit(uint32_t flags) { return logged("zeInit", flags), *setting("STAND_IN_INTEL") ? 0 : 0x78000001; }

int zeDriverGet(uint32_t *count, const void **drivers) {
    if (drivers) drivers[0] = "driver";
    return *count = 1, 0;
}

static char kind_of(long device) { return setting("STAND_IN_INTEL")[device / 0x100 - 1]; }

int zeDeviceGet(const char *driver, uint32_t *count, long *devices) {
    const char *mask = setting("ZE_AFFINITY_MASK");
    *count = 0;
    for (uint32_t gpu = 0; gpu < strlen(setting("STAND_IN_INTEL")); gpu++) {
        if (*mask && !strchr(mask, '0' + gpu)) continue;
        if (devices) devices[*count] = 0x100 * (gpu + 1);
        ++*count;
    }
    return strcmp(driver, "driver");
}

int zeDeviceGetSubDevices(long device, uint32_t *count, long *tiles) {
    *count = kind_of(device) == 't' && device % 0x100 == 0 ? 2 : 0;
    for (uint32_t tile = 0; tiles && tile < *count; tile++) tiles[tile] = device + tile + 1;
    return 0;
}

int zeDeviceGetProperties(long device, Properties *properties) {
    if (properties->structure_type != 3) return 0x78000004;
    *properties = (Properties){.type = 1, .flags = kind_of(device) == 'i', .name = "Stand-in Intel GPU",
                               .uuid = {device / 0x100 - 1, device % 0x100, [15] = 1}};
    return 0;
}

typedef struct {
    int structure_type;
    void *next;
    uint32_t domain, bus, device, function;
    int32_t generation, width;
    int64_t bandwidth;
} PciProperties;

int zeDevicePciGetPropertiesExt(long device, PciProperties *pci) {
    if (pci->structure_type != 0x10008) return 0x78000004;
    return *pci = (PciProperties){.bus = 0xb0 + device / 0x100 - 1}, 0;
}

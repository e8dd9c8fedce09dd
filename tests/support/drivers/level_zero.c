/* Level Zero's loader. STAND_IN_INTEL has a letter for each GPU: d discrete, i integrated.
 * A ZE_AFFINITY_MASK leaves as many as it has entries. */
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

int zeDeviceGet(const char *driver, uint32_t *count, const char **devices) {
    const char *gpus = setting("STAND_IN_INTEL"), *mask = setting("ZE_AFFINITY_MASK");
    *count = *mask ? (strlen(mask) + 1) / 2 : strlen(gpus);
    for (uint32_t index = 0; devices && index < *count; index++) devices[index] = gpus + index;
    return strcmp(driver, "driver");
}

int zeDeviceGetProperties(const char *device, Properties *properties) {
    if (properties->structure_type != 3) return 0x78000004;
    *properties = (Properties){.type = 1, .flags = *device == 'i', .name = "Stand-in Intel GPU"};
    return 0;
}

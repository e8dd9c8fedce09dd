/* The rest of libcuda. Its kernel miscounts on the GPU that STAND_IN_MISCOUNTS numbers. */
#include "stand_in.h"
int cuCtxGetDevice(int *device);
int cuMemAlloc_v2(void **address, size_t bytes) { return !(*address = malloc(bytes)); }
int cuMemFree_v2(void *address) { return free(address), 0; }
int cuMemcpyHtoD_v2(void *to, void *from, size_t bytes) { return !memcpy(to, from, bytes); }
int cuMemcpyDtoH_v2(void *to, void *from, size_t bytes) { return !memcpy(to, from, bytes); }
int cuModuleLoadData(void **module, char *text) { return 0; }
int cuModuleGetFunction(void **function, void *module, char *name) { return 0; }
int cuLaunchKernel(void *f, int blocks, int y, int z, int width, int h, int d, int m, void *s, void **given) {
    float *results = *(float **)given[0];
    int device;
    cuCtxGetDevice(&device);
    for (int i = 0; i < blocks * width; i++) results[i] = 4 * *(int *)given[1] * *(float *)given[2];
    results[7] += '0' + device == *setting("STAND_IN_MISCOUNTS");
    return 0;
}

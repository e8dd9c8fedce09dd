/* The arithmetic of reductions. */
#pragma once

#include <stddef.h>

/* Combines `bytes` of each of `n` sources, in their order, into `out`, which may be one of them. */
typedef void Kernel(void *out, const void *const *sources, int n, size_t bytes);

typedef struct {
    const char *dtype, *op;
    Kernel *run;
} Reduction;

extern const Reduction REDUCTIONS[];
extern const int REDUCTION_COUNT;

/* The arithmetic of reductions. */
#pragma once

#include <stddef.h>

/* Combines `bytes` of each of `n` sources, in their order, into `out`, which may be one of them. */
typedef void Kernel(void *out, const void *const *sources, int n, size_t bytes);

/* From the caller's dtype to that of partial results, or back. `bytes` are in the caller's. */
typedef void Conversion(void *out, const void *in, size_t bytes, int ranks);

typedef struct {
    const char *dtype, *op;
    Kernel *run;
    /* For a reduction in two levels, where it is not just `run` twice. Widening doubles the bytes. */
    Kernel *partial;
    Conversion *widen, *finish;
} Reduction;

extern const Reduction REDUCTIONS[];
extern const int REDUCTION_COUNT;

/* A handle is 0x10000, plus 0x100 for each GPU before this one, plus a MIG instance's number from 1. */
#include "stand_in.h"

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, GPU_IS_LOST = 15 };
typedef unsigned long Handle;

static inline unsigned gpu_of(Handle handle) { return (handle >> 8) & 0xff; }
static inline unsigned instance_of(Handle handle) { return handle & 0xff; }

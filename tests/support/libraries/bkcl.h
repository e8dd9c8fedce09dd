/* A stand-in for Kunlunxin's header. Whatever is not public is odd here: the numbers, the id's size, a success
 * that is not 0, and C++ linkage. STAND_IN_OLD is another release: no bfloat16 or abort, and two ops swapped. */
#pragma once
#include <stddef.h>

typedef struct BKCLContext *BKCLContext_t;
typedef struct XPUQueue *XPUStream;
typedef struct { char internal[203]; } BKCLUniqueId;
typedef enum { BKCL_INVALID_ARGUMENT = 0, BKCL_SUCCESS = 41, BKCL_RUNTIME_ERROR = -9 } BKCLResult_t;

typedef enum {
    BKCL_INT64 = 3, BKCL_FLOAT16 = 7, BKCL_UINT8 = 1009, BKCL_FLOAT = -2, BKCL_FLOAT64 = 0, BKCL_INT32 = 77,
#ifndef STAND_IN_OLD
    BKCL_BFLOAT16 = 8,
#endif
} BKCLDataType;

#ifdef STAND_IN_OLD
typedef enum { BKCL_MIN = 2, BKCL_ADD = 13, BKCL_MAX = 0, BKCL_PRODUCT = 500 } BKCLOp;
#else
typedef enum { BKCL_MIN = 0, BKCL_ADD = 13, BKCL_MAX = 2, BKCL_PRODUCT = 500 } BKCLOp;
#endif

BKCLResult_t bkcl_get_unique_id(BKCLUniqueId *id);
BKCLResult_t bkcl_init_rank(BKCLContext_t *context, int rank, int size, const BKCLUniqueId *id);
BKCLResult_t bkcl_destroy_context(BKCLContext_t context);
#ifndef STAND_IN_OLD
BKCLResult_t bkcl_comm_abort(BKCLContext_t context);
#endif
BKCLResult_t bkcl_group_start();
BKCLResult_t bkcl_group_end();
BKCLResult_t bkcl_all_reduce(BKCLContext_t, const void *, void *, size_t, BKCLDataType, BKCLOp, XPUStream);
BKCLResult_t bkcl_reduce(BKCLContext_t, const void *, void *, size_t, BKCLDataType, BKCLOp, int, XPUStream);
BKCLResult_t bkcl_reduce_scatter(BKCLContext_t, const void *, void *, size_t, BKCLDataType, BKCLOp, XPUStream);
BKCLResult_t bkcl_broadcast(BKCLContext_t, const void *, void *, size_t, BKCLDataType, int, XPUStream);
BKCLResult_t bkcl_all_gather(BKCLContext_t, const void *, size_t, void *, BKCLDataType, XPUStream);
BKCLResult_t bkcl_send(BKCLContext_t, const void *, size_t, int, BKCLDataType, XPUStream);
BKCLResult_t bkcl_recv(BKCLContext_t, void *, size_t, int, BKCLDataType, XPUStream);

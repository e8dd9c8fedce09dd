/* A stand-in for libbkcl. STAND_IN_BKCL makes it faulty: "wrong" gives the maximum for a sum, "idle" reports
 * success and does nothing, and "refusing" lets nobody join. */
#include "bkcl.h"

#include "core.h"

#define COMM ((core_comm *)context)

extern "C" int xpu_current_device(int *device);

static bool is(const char *fault) { return getenv("STAND_IN_BKCL") && !strcmp(getenv("STAND_IN_BKCL"), fault); }

static BKCLResult_t result(int code) {
    return code == CORE_OK ? BKCL_SUCCESS : code == CORE_PEER_LOST ? BKCL_RUNTIME_ERROR : BKCL_INVALID_ARGUMENT;
}

static core_type type_of(BKCLDataType type) {
    switch (type) {
    case BKCL_UINT8: return CORE_U8;
    case BKCL_INT32: return CORE_I32;
    case BKCL_INT64: return CORE_I64;
    case BKCL_FLOAT16: return CORE_F16;
    case BKCL_BFLOAT16: return CORE_BF16;
    case BKCL_FLOAT: return CORE_F32;
    case BKCL_FLOAT64: return CORE_F64;
    default: return CORE_NO_TYPE;
    }
}

static core_op op_of(BKCLOp op) {
    switch (op) {
    case BKCL_ADD: return is("wrong") ? CORE_MAX : CORE_SUM;
    case BKCL_PRODUCT: return CORE_PROD;
    case BKCL_MIN: return CORE_MIN;
    case BKCL_MAX: return CORE_MAX;
    default: return CORE_NO_OP;
    }
}

BKCLResult_t bkcl_get_unique_id(BKCLUniqueId *id) {
    core_make_id(id->internal + sizeof *id - CORE_ID_BYTES); /* at the end, so that a short id shows */
    return BKCL_SUCCESS;
}

BKCLResult_t bkcl_init_rank(BKCLContext_t *context, int rank, int size, const BKCLUniqueId *id) {
    if (is("refusing")) return BKCL_INVALID_ARGUMENT;
    int device;
    xpu_current_device(&device);
    return result(core_connect((core_comm **)context, id->internal + sizeof *id - CORE_ID_BYTES, rank, size, device));
}

BKCLResult_t bkcl_destroy_context(BKCLContext_t context) { return core_destroy(COMM), BKCL_SUCCESS; }

BKCLResult_t bkcl_comm_abort(BKCLContext_t context) {
    fputs("stand-in: aborted\n", stderr);
    return bkcl_destroy_context(context);
}

BKCLResult_t bkcl_group_start() { return BKCL_SUCCESS; }

BKCLResult_t bkcl_group_end() { return BKCL_SUCCESS; }

BKCLResult_t bkcl_all_reduce(BKCLContext_t context, const void *from, void *to, size_t count, BKCLDataType type,
                             BKCLOp op, XPUStream stream) {
    if (is("idle")) return BKCL_SUCCESS;
    return result(core_all_reduce(COMM, from, to, count, type_of(type), op_of(op), stream));
}

BKCLResult_t bkcl_reduce(BKCLContext_t context, const void *from, void *to, size_t count, BKCLDataType type,
                         BKCLOp op, int root, XPUStream stream) {
    return result(core_reduce(COMM, from, to, count, type_of(type), op_of(op), root, stream));
}

BKCLResult_t bkcl_reduce_scatter(BKCLContext_t context, const void *from, void *to, size_t count,
                                 BKCLDataType type, BKCLOp op, XPUStream stream) {
    return result(core_reduce_scatter(COMM, from, to, count, type_of(type), op_of(op), stream));
}

BKCLResult_t bkcl_broadcast(BKCLContext_t context, const void *from, void *to, size_t count, BKCLDataType type,
                            int root, XPUStream stream) {
    return result(core_broadcast(COMM, from, to, count, type_of(type), root, stream));
}

BKCLResult_t bkcl_all_gather(BKCLContext_t context, const void *from, size_t count, void *to, BKCLDataType type,
                             XPUStream stream) {
    return result(core_all_gather(COMM, from, to, count, type_of(type), stream));
}

BKCLResult_t bkcl_send(BKCLContext_t context, const void *from, size_t count, int peer, BKCLDataType type,
                       XPUStream stream) {
    return result(core_send(COMM, from, count, type_of(type), peer, stream));
}

BKCLResult_t bkcl_recv(BKCLContext_t context, void *to, size_t count, int peer, BKCLDataType type,
                       XPUStream stream) {
    return result(core_recv(COMM, to, count, type_of(type), peer, stream));
}

/* A stand-in for libnccl, compiled against the real nccl.h.
 *
 * STANDIN_VERSION sets the version, STANDIN_HANG makes joining hang, and while the file that STANDIN_BROKEN
 * names exists there is an asynchronous error.
 */
#include <nccl.h>

#include "core.h"

#define COMM ((core_comm *)comm)

static ncclResult_t result(int code) {
    return code == CORE_OK ? ncclSuccess : code == CORE_PEER_LOST ? ncclRemoteError : ncclInvalidArgument;
}

static core_type type_of(ncclDataType_t type) {
    switch (type) {
    case ncclInt8: return CORE_I8;
    case ncclUint8: return CORE_U8;
    case ncclInt32: return CORE_I32;
    case ncclUint32: return CORE_U32;
    case ncclInt64: return CORE_I64;
    case ncclUint64: return CORE_U64;
    case ncclFloat16: return CORE_F16;
    case ncclBfloat16: return CORE_BF16;
    case ncclFloat32: return CORE_F32;
    case ncclFloat64: return CORE_F64;
    default: return CORE_NO_TYPE;
    }
}

static core_op op_of(ncclRedOp_t op) {
    switch (op) {
    case ncclSum: return CORE_SUM;
    case ncclProd: return CORE_PROD;
    case ncclMin: return CORE_MIN;
    case ncclMax: return CORE_MAX;
    case ncclAvg: return CORE_AVG;
    default: return CORE_NO_OP;
    }
}

int standin_open_comms;

ncclResult_t ncclGetVersion(int *version) {
    *version = getenv("STANDIN_VERSION") ? atoi(getenv("STANDIN_VERSION")) : NCCL_VERSION_CODE;
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    core_make_id(id->internal + sizeof *id - CORE_ID_BYTES); /* at the end, so that a short id shows */
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    while (getenv("STANDIN_HANG")) pause();
    standin_open_comms++;
    return result(core_connect((core_comm **)comm, id.internal + sizeof id - CORE_ID_BYTES, rank, size));
}

/* All ids go into the one that the ranks meet at, so ranks whose lists differ never meet. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int count, ncclUniqueId *ids,
                                      ncclConfig_t *config) {
    if (config || count < 1 || count > size) return ncclInvalidArgument;
    ncclUniqueId all = ids[0];
    for (int i = 1; i < count; i++) {
        if (!memcmp(&ids[i], &ids[i - 1], sizeof all) || ids[i].internal[sizeof all - 1] != 1)
            return ncclInvalidArgument;
        for (size_t at = 0; at < sizeof all - 1; at++) all.internal[at] = 3 * all.internal[at] + ids[i].internal[at];
    }
    fprintf(stderr, "stand-in: %d ids for %d ranks\n", count, size);
    return ncclCommInitRank(comm, size, all, rank);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    standin_open_comms--;
    core_destroy(COMM);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    fputs("stand-in: aborted\n", stderr);
    return ncclCommDestroy(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    const char *sign = getenv("STANDIN_BROKEN");
    *state = sign && !access(sign, F_OK) ? ncclRemoteError : ncclSuccess;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t code) {
    return code == ncclRemoteError ? "remote error" : "invalid argument";
}

const char *ncclGetLastError(ncclComm_t comm) { return "the stand-in's detail"; }

ncclResult_t ncclGroupStart() { return ncclSuccess; }

ncclResult_t ncclGroupEnd() { return ncclSuccess; }

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    return result(core_all_reduce(COMM, from, to, count, type_of(type), op_of(op), stream));
}

ncclResult_t ncclReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    return result(core_reduce(COMM, from, to, count, type_of(type), op_of(op), root, stream));
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
    return result(core_reduce_scatter(COMM, from, to, count, type_of(type), op_of(op), stream));
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
    return result(core_broadcast(COMM, from, to, count, type_of(type), root, stream));
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    return result(core_all_gather(COMM, from, to, count, type_of(type), stream));
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return result(core_send(COMM, from, count, type_of(type), peer, stream));
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return result(core_recv(COMM, to, count, type_of(type), peer, stream));
}

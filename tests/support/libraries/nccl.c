/* A stand-in for libnccl, compiled against the real nccl.h. As NCCL 2.30's source has it:
 * - settings come from the environment, then NCCL_CONF_FILE or ~/.nccl.conf, then /etc/nccl.conf;
 * - peers are connected inside a communicator's first call;
 * - under NCCL_COMM_BLOCKING=0 a thread does the work, and all is ncclInProgress until it is done;
 * - a call that a graph captures runs at each replay, and destroy and abort wait until that graph is gone;
 * - destroy also waits until the node's other ranks destroy or die, as it does with PXN.
 *
 * STAND_IN_NCCL_VERSION sets the version. STAND_IN_NCCL makes it faulty: "absent" hangs in joining,
 * "unreachable" in connecting, and "wrong" gives the maximum for a sum.
 * While the file STAND_IN_BROKEN exists there is an asynchronous error.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <nccl.h>
#include <pthread.h>

#include "core.h"

typedef enum { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, SEND, RECV } Kind;

typedef struct Call {
    ncclComm_t comm;
    Kind kind;
    const void *from;
    void *to;
    size_t count;
    core_type type;
    core_stream *stream;
    core_op op;
    int peer; /* or the root */
    struct Call *next;
} Call;

struct ncclComm {
    core_comm *data, *proxies;
    int is_blocking, is_connected;
    _Atomic int graphs;
    _Atomic ncclResult_t state;
};

static __thread Call *grouped;
static __thread int group_depth;

static void read_settings(const char *path) {
    FILE *file = fopen(path, "r");
    for (char line[4096], *value; file && fgets(line, sizeof line, file);) {
        line[strcspn(line, "\r\n")] = 0;
        if (line[0] != '#' && (value = strchr(line, '='))) *value = 0, setenv(line, value + 1, 0);
    }
    if (file) fclose(file);
}

static void read_all_settings(void) {
    char own[4096];
    const char *named = getenv("NCCL_CONF_FILE");
    snprintf(own, sizeof own, "%s/.nccl.conf", getenv("HOME") ? getenv("HOME") : "");
    read_settings(named && *named ? named : own);
    read_settings("/etc/nccl.conf");
}

static const char *setting(const char *name) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_all_settings);
    return getenv(name) ? getenv(name) : "";
}

static int is(const char *fault) { return !strcmp(setting("STAND_IN_NCCL"), fault); }

static int is_blocking(void) { return strcmp(setting("NCCL_COMM_BLOCKING"), "0") != 0; }

/* This thread's, from CUDA or else from HIP. */
static int current_device(void) {
    void *cuda = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    int device, (*ask)(int *) = cuda ? dlsym(cuda, "cuCtxGetDevice") : dlsym(RTLD_DEFAULT, "hipGetDevice");
    return ask && !ask(&device) ? device : 0;
}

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

ncclResult_t ncclGetVersion(int *version) {
    *version = atoi(setting("STAND_IN_NCCL_VERSION")) ?: NCCL_VERSION_CODE;
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    core_make_id(id->internal + sizeof *id - CORE_ID_BYTES); /* at the end, so that a short id shows */
    return ncclSuccess;
}

static void in_background(ncclComm_t comm, void *(*work)(void *), void *argument) {
    pthread_t thread;
    comm->state = ncclInProgress;
    pthread_create(&thread, NULL, work, argument);
    pthread_detach(thread);
}

static void *become_ready(void *comm) {
    usleep(20000);
    ((ncclComm_t)comm)->state = ncclSuccess;
    return NULL;
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
    while (is("absent")) pause();
    ncclComm_t comm = *made = calloc(1, sizeof *comm);
    char *place = id.internal + sizeof id - CORE_ID_BYTES;
    int code = core_connect(&comm->data, place, rank, size, current_device());
    place[0] ^= 1;
    code = code ?: core_connect(&comm->proxies, place, rank, size, 0);
    if (!code && !(comm->is_blocking = is_blocking())) in_background(comm, become_ready, comm);
    return result(code);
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
    ncclResult_t code = ncclCommInitRank(comm, size, all, rank);
    return code || is_blocking() ? code : ncclInProgress;
}

static _Atomic int releasing;

/* The worst that can come of unloading CUDA under a thread that is still in NCCL. */
__attribute__((destructor)) static void unload(void) {
    if (releasing) abort();
}

static ncclResult_t release(ncclComm_t comm, int waits_for_peers) {
    if (current_device() != comm->data->device) return ncclInvalidArgument; /* NCCL would make a context there */
    releasing++;
    while (comm->graphs) usleep(2000);
    for (int peer = 0; peer < comm->proxies->size; peer++)
        if (peer != comm->proxies->rank) shutdown(comm->proxies->peers[peer], SHUT_WR);
    for (int peer = 0, nothing; waits_for_peers && peer < comm->proxies->size; peer++)
        if (peer != comm->proxies->rank) core_get(comm->proxies, peer, &nothing, 1);
    core_destroy(comm->data), core_destroy(comm->proxies), free(comm);
    releasing--;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    if (comm->state == ncclInProgress) return ncclInvalidArgument;
    if (!strcmp(setting("NCCL_DEBUG"), "INFO")) fputs("stand-in: destroying\n", stderr);
    return release(comm, 1);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    fputs("stand-in: aborted\n", stderr);
    return release(comm, 0);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    *state = access(setting("STAND_IN_BROKEN"), F_OK) ? comm->state : ncclRemoteError;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t code) {
    return code == ncclRemoteError ? "remote error" : code == ncclInProgress ? "in progress" : "invalid argument";
}

const char *ncclGetLastError(ncclComm_t comm) { return "the stand-in's detail"; }

static int run(const Call *c, core_stream *stream) {
    core_comm *data = c->comm->data;
    switch (c->kind) {
    case ALL_REDUCE: return core_all_reduce(data, c->from, c->to, c->count, c->type, c->op, stream);
    case REDUCE: return core_reduce(data, c->from, c->to, c->count, c->type, c->op, c->peer, stream);
    case REDUCE_SCATTER: return core_reduce_scatter(data, c->from, c->to, c->count, c->type, c->op, stream);
    case BROADCAST: return core_broadcast(data, c->from, c->to, c->count, c->type, c->peer, stream);
    case ALL_GATHER: return core_all_gather(data, c->from, c->to, c->count, c->type, stream);
    case SEND: return core_send(data, c->from, c->count, c->type, c->peer, stream);
    default: return core_recv(data, c->to, c->count, c->type, c->peer, stream);
    }
}

static int replay(void *call) { return run(call, &(core_stream){.is_current = 1}); }

static void forget(void *call) { ((Call *)call)->comm->graphs--, free(call); }

static void *launch(void *calls) {
    ncclComm_t comm = ((Call *)calls)->comm;
    int code = CORE_OK;
    while (!comm->is_connected && is("unreachable")) pause();
    comm->is_connected = 1;
    for (Call *call = calls, *next; call; call = next) {
        next = call->next;
        if (call->stream && call->stream->capture)
            comm->graphs++, call->stream->capture(replay, forget, call);
        else
            code = code ?: run(call, call->stream), free(call);
    }
    if (!comm->is_blocking) comm->state = result(code);
    return (void *)(intptr_t)result(code);
}

ncclResult_t ncclGroupStart() { return group_depth++, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
    Call *calls = grouped;
    if (--group_depth || !calls) return ncclSuccess;
    grouped = NULL;
    if (calls->comm->is_blocking) return (intptr_t)launch(calls);
    in_background(calls->comm, launch, calls);
    return ncclInProgress;
}

static ncclResult_t enqueue(Call call) {
    if (call.comm->state == ncclInProgress) return ncclInvalidArgument;
    Call **last = &grouped;
    while (*last) last = &(*last)->next;
    *(*last = malloc(sizeof call)) = call;
    return ncclGroupStart(), ncclGroupEnd();
}

#define ENQUEUE(kind, from, to, ...) \
    enqueue((Call){comm, kind, from, to, count, type_of(type), (core_stream *)stream, __VA_ARGS__})

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    return ENQUEUE(ALL_REDUCE, from, to, .op = op_of(is("wrong") && op == ncclSum ? ncclMax : op));
}

ncclResult_t ncclReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    return ENQUEUE(REDUCE, from, to, .op = op_of(op), .peer = root);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
    return ENQUEUE(REDUCE_SCATTER, from, to, .op = op_of(op));
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
    return ENQUEUE(BROADCAST, from, to, .peer = root);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    return ENQUEUE(ALL_GATHER, from, to);
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return ENQUEUE(SEND, from, NULL, .peer = peer);
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return ENQUEUE(RECV, NULL, to, .peer = peer);
}

/* Collectives between processes over Unix sockets, for the stand-ins of vendors' libraries.
 *
 * Every call blocks and returns 0 or a CORE_ error. A "device" address is a host address with CORE_DEVICE_BIT and
 * the device's index above it (see cores/runtime.py), so that the host faults on it. A call is refused unless its
 * memory is on the device that the rank joined on, and its stream is the framework's current one.
 * As on real devices, min and max drop a NaN. Builds as C and as C++.
 */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define CORE_DEVICE_BIT ((uintptr_t)1 << 62)
#define CORE_UNOWNED_BIT ((uintptr_t)1 << 61) /* no framework's memory, so the default stream is right for it */
#define CORE_INDEX_SHIFT 52
#define CORE_ID_BYTES 32
#define CORE_TRY(call) do { int code_ = (call); if (code_) return code_; } while (0)

enum { CORE_OK, CORE_BAD_ARGUMENT, CORE_PEER_LOST };
typedef enum {
    CORE_I8, CORE_U8, CORE_I32, CORE_U32, CORE_I64, CORE_U64, CORE_F16, CORE_BF16, CORE_F32, CORE_F64,
    CORE_NO_TYPE
} core_type;
typedef enum { CORE_SUM, CORE_PROD, CORE_MIN, CORE_MAX, CORE_AVG, CORE_NO_OP } core_op;
typedef struct { int rank, size, device, peers[64]; } core_comm;
typedef struct {
    int is_current;
    /* Set while a graph is captured. The graph calls `run` at each replay, and `release` when it is destroyed. */
    void (*capture)(int (*run)(void *), void (*release)(void *), void *call);
} core_stream;

static const size_t core_sizes[] = {1, 1, 4, 4, 8, 8, 2, 2, 4, 8, 0};

static inline void core_make_id(char *id) {
    uint64_t random[2] = {0, 0};
    if (getrandom(random, sizeof random, 0) < 0) abort();
    memcpy(id, random, sizeof random);
    memset(id + sizeof random, 0, CORE_ID_BYTES - sizeof random); /* so that an id cut at a NUL shows */
    id[CORE_ID_BYTES - 1] = 1;
}

static inline int core_put(core_comm *c, int peer, const void *data, size_t bytes) {
    for (ssize_t done; bytes; bytes -= done, data = (const char *)data + done)
        if ((done = send(c->peers[peer], data, bytes, MSG_NOSIGNAL)) <= 0) return CORE_PEER_LOST;
    return CORE_OK;
}

static inline int core_get(core_comm *c, int peer, void *data, size_t bytes) {
    for (ssize_t done; bytes; bytes -= done, data = (char *)data + done)
        if ((done = recv(c->peers[peer], data, bytes, 0)) <= 0) return CORE_PEER_LOST;
    return CORE_OK;
}

static inline struct sockaddr_un core_address(const char *id, int rank) {
    struct sockaddr_un address;
    memset(&address, 0, sizeof address);
    address.sun_family = AF_UNIX;
    memcpy(address.sun_path + 1, id, CORE_ID_BYTES);
    address.sun_path[CORE_ID_BYTES + 1] = (char)rank;
    return address;
}

static inline int core_connect(core_comm **made, const char *id, int rank, int size, int device) {
    if (rank < 0 || rank >= size || size > 64 || id[CORE_ID_BYTES - 1] != 1) return CORE_BAD_ARGUMENT;
    core_comm *c = *made = (core_comm *)calloc(1, sizeof *c);
    c->rank = rank, c->size = size, c->device = device;
    struct sockaddr_un address = core_address(id, rank);
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, size))
        return CORE_BAD_ARGUMENT;
    for (int peer = 0; peer < rank; peer++) {
        address = core_address(id, peer);
        c->peers[peer] = socket(AF_UNIX, SOCK_STREAM, 0);
        while (connect(c->peers[peer], (struct sockaddr *)&address, sizeof address)) usleep(2000);
        CORE_TRY(core_put(c, peer, &rank, sizeof rank));
    }
    for (int later = rank + 1, peer; later < size; later++) {
        c->peers[rank] = accept(listener, NULL, NULL);
        CORE_TRY(core_get(c, rank, &peer, sizeof peer));
        c->peers[peer] = c->peers[rank];
    }
    close(listener);
    return CORE_OK;
}

static inline void core_destroy(core_comm *c) {
    for (int peer = 0; peer < c->size; peer++)
        if (peer != c->rank) close(c->peers[peer]);
    free(c);
}

static inline char *core_host(const void *device) {
    return (char *)((uintptr_t)device & (((uintptr_t)1 << CORE_INDEX_SHIFT) - 1));
}

static inline int core_owns(core_comm *c, const void *address) {
    uintptr_t bits = (uintptr_t)address;
    return bits & CORE_DEVICE_BIT && (int)(bits >> CORE_INDEX_SHIFT & 0xff) == c->device;
}

static inline int core_check(core_comm *c, const void *a, const void *b, size_t count, core_type type, void *stream) {
    int in_order = stream ? ((core_stream *)stream)->is_current : ((uintptr_t)a & CORE_UNOWNED_BIT) != 0;
    return core_owns(c, a) && core_owns(c, b) && count && type != CORE_NO_TYPE && in_order ? 0 : CORE_BAD_ARGUMENT;
}

/* A message carries its length, so that ranks that disagree fail instead of drifting apart. */
static inline int core_post(core_comm *c, int peer, const void *data, size_t bytes) {
    if (peer < 0 || peer >= c->size || peer == c->rank) return CORE_BAD_ARGUMENT;
    CORE_TRY(core_put(c, peer, &bytes, sizeof bytes));
    return core_put(c, peer, data, bytes);
}

static inline int core_take(core_comm *c, int peer, void *data, size_t bytes) {
    size_t sent;
    if (peer < 0 || peer >= c->size || peer == c->rank) return CORE_BAD_ARGUMENT;
    CORE_TRY(core_get(c, peer, &sent, sizeof sent));
    return sent == bytes ? core_get(c, peer, data, bytes) : CORE_BAD_ARGUMENT;
}

static inline double core_from_half(uint16_t h) {
    int exponent = h >> 10 & 31, fraction = h & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                 : ldexp(fraction, -24);
    return h >> 15 ? -size : size;
}

static inline uint16_t core_to_half(double x) {
    int exponent, sign = signbit(x) ? 0x8000 : 0;
    if (isnan(x)) return 0x7e00;
    if (fabs(x) >= 65520) return sign | 0x7c00;
    frexp(fmax(fabs(x), 0x1p-14), &exponent);
    return sign | (((exponent + 13) << 10) + (int)rint(ldexp(fabs(x), 11 - exponent)));
}

static inline double core_from_bfloat(uint16_t b) {
    uint32_t bits = (uint32_t)b << 16;
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

static inline uint16_t core_to_bfloat(double wide) {
    float x = (float)wide;
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return isnan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#define CORE_INTEGERS(T)                                                                               \
    for (size_t i = 0; i < count; i++) {                                                               \
        T a = ((T *)rows)[i];                                                                          \
        for (int r = 1; r < ranks; r++) {                                                              \
            T b = ((T *)rows)[r * count + i];                                                          \
            a = op == CORE_SUM ? (T)((uint64_t)a + b) : op == CORE_PROD ? (T)((uint64_t)a * b)         \
                : (op == CORE_MIN) == (a < b) ? a : b;                                                 \
        }                                                                                              \
        ((T *)out)[i] = a;                                                                             \
    }                                                                                                  \
    break
#define CORE_FLOATS(T, load, store)                                                                    \
    for (size_t i = 0; i < count; i++) {                                                               \
        double a = load(((T *)rows)[i]);                                                               \
        for (int r = 1; r < ranks; r++) {                                                              \
            double b = load(((T *)rows)[r * count + i]);                                               \
            a = op == CORE_PROD ? a * b : op == CORE_MIN ? fmin(a, b) : op == CORE_MAX ? fmax(a, b) : a + b; \
        }                                                                                              \
        ((T *)out)[i] = store(op == CORE_AVG ? a / ranks : a);                                         \
    }                                                                                                  \
    break

static inline void core_fold(char *rows, char *out, size_t count, int ranks, core_type type, core_op op) {
    switch (type) {
    case CORE_I8: CORE_INTEGERS(int8_t);
    case CORE_U8: CORE_INTEGERS(uint8_t);
    case CORE_I32: CORE_INTEGERS(int32_t);
    case CORE_U32: CORE_INTEGERS(uint32_t);
    case CORE_I64: CORE_INTEGERS(int64_t);
    case CORE_U64: CORE_INTEGERS(uint64_t);
    case CORE_F16: CORE_FLOATS(uint16_t, core_from_half, core_to_half);
    case CORE_BF16: CORE_FLOATS(uint16_t, core_from_bfloat, core_to_bfloat);
    case CORE_F32: CORE_FLOATS(float, (double), (float));
    default: CORE_FLOATS(double, (double), (double));
    }
}

static inline int core_send(core_comm *c, const void *from, size_t count, core_type type, int peer, void *stream) {
    CORE_TRY(core_check(c, from, from, count, type, stream));
    return core_post(c, peer, core_host(from), count * core_sizes[type]);
}

static inline int core_recv(core_comm *c, void *to, size_t count, core_type type, int peer, void *stream) {
    CORE_TRY(core_check(c, to, to, count, type, stream));
    return core_take(c, peer, core_host(to), count * core_sizes[type]);
}

static inline int core_broadcast(
    core_comm *c, const void *from, void *to, size_t count, core_type type, int root, void *stream) {
    CORE_TRY(core_check(c, c->rank == root ? from : to, to, count, type, stream));
    if (c->rank != root) return core_recv(c, to, count, type, root, stream);
    for (int peer = 0; peer < c->size; peer++)
        if (peer != root) CORE_TRY(core_send(c, from, count, type, peer, stream));
    memmove(core_host(to), core_host(from), count * core_sizes[type]);
    return CORE_OK;
}

static inline int core_reduce(
    core_comm *c, const void *from, void *to, size_t count, core_type type, core_op op, int root, void *stream) {
    CORE_TRY(op == CORE_NO_OP ? CORE_BAD_ARGUMENT : core_check(c, from, c->rank == root ? to : from, count, type, stream));
    if (c->rank != root) return core_send(c, from, count, type, root, stream);
    size_t bytes = count * core_sizes[type];
    char *rows = (char *)malloc(bytes * c->size);
    int code = CORE_OK;
    memcpy(rows + root * bytes, core_host(from), bytes);
    for (int peer = 0; peer < c->size && !code; peer++)
        if (peer != root) code = core_take(c, peer, rows + peer * bytes, bytes);
    if (!code) core_fold(rows, core_host(to), count, c->size, type, op);
    free(rows);
    return code;
}

static inline int core_all_reduce(
    core_comm *c, const void *from, void *to, size_t count, core_type type, core_op op, void *stream) {
    CORE_TRY(core_reduce(c, from, to, count, type, op, 0, stream));
    return core_broadcast(c, to, to, count, type, 0, stream);
}

static inline int core_reduce_scatter(
    core_comm *c, const void *from, void *to, size_t count, core_type type, core_op op, void *stream) {
    for (int root = 0; root < c->size; root++)
        CORE_TRY(core_reduce(c, (const char *)from + root * count * core_sizes[type], to, count, type, op, root, stream));
    return CORE_OK;
}

static inline int core_all_gather(
    core_comm *c, const void *from, void *to, size_t count, core_type type, void *stream) {
    for (int root = 0; root < c->size; root++)
        CORE_TRY(core_broadcast(c, from, (char *)to + root * count * core_sizes[type], count, type, root, stream));
    return CORE_OK;
}

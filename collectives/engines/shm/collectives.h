/* Collectives over one segment of shared memory. Nothing here knows of Python. */
#pragma once

#include <stddef.h>

#include "barrier.h"
#include "kernels.h"

enum { MAX_RANKS = 256 };

typedef enum { BARRIER, ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, REDUCE, EXCHANGE, KEY } Kind;

/* What the ranks must agree on. They compare it at a collective's first barrier. */
typedef struct {
    uint16_t kind, reduction;
    uint32_t root;
    uint64_t bytes, division;
} Call;

typedef struct {
    Barrier barrier;
    size_t buffer_bytes;
    int cores;    /* that the ranks may run on, together */
    Call call;    /* the current one */
    bool streams; /* its result goes past the cache */
} Group;

/* A rank's part of the segment lies between its offset and the next rank's. */
size_t segment_offset(int rank, size_t buffer_bytes);
void group_attach(Group *, void *segment, size_t buffer_bytes);

/* `bounds` has the size + 1 offsets that divide the whole among the ranks. Lengths are in bytes.
 * Off its root, a reduce has no `recv`. */
Outcome agree(Group *, Call);
Outcome all_reduce(Group *, const char *send, char *recv, size_t bytes, int reduction);
Outcome reduce(Group *, const char *send, char *recv, size_t bytes, int reduction, int root);
Outcome reduce_scatter(Group *, const char *send, char *recv, const size_t *bounds, int reduction);
Outcome all_gather(Group *, const char *send, char *recv, const size_t *bounds);
Outcome broadcast(Group *, const char *send, char *recv, size_t bytes, int root);

typedef struct {
    char *data;
    size_t bytes;
} Span;

/* Each has a span for every rank, and is used up. The two ends of a transfer must agree on its length. */
Outcome exchange(Group *, Span *sends, Span *recvs);

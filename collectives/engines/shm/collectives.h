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
    Call call; /* the current one */
    bool agreed;
} Group;

/* A rank's part of the segment lies between its offset and the next rank's. */
size_t segment_offset(int rank, size_t buffer_bytes);
void group_attach(Group *, void *segment, size_t buffer_bytes);

/* `bounds` has the size + 1 offsets that divide the whole among the ranks. Lengths are in bytes. */
Outcome agree(Group *, Call);
Outcome all_reduce(Group *, const char *send, char *recv, size_t bytes, int reduction);
Outcome reduce_scatter(Group *, const char *send, char *recv, const size_t *bounds, int reduction);
Outcome all_gather(Group *, const char *send, char *recv, const size_t *bounds);
Outcome broadcast(Group *, const char *send, char *recv, size_t bytes, int root);

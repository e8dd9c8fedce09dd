/* Collectives of a group on several hosts. The first rank on each, its leader, alone uses the network. */
#pragma once

#include "network.h"

enum {
    /* A chunk is written, reduced, sent and read in turn, and keeps its buffer for all of that. */
    CHUNK_BUFFERS = IN_FLIGHT + 3,
    /* After the ranks' slots in the segment: those, and room for what each transfer receives. */
    HOST_BUFFERS = CHUNK_BUFFERS + IN_FLIGHT,
    BLOCK_UNIT = 16, /* a whole number of any dtype's elements */
};

typedef struct {
    Group *local; /* the ranks of this host */
    Network network;
    int size, largest_host;
    int *host_of;            /* by rank */
    int *members, *firsts;   /* the ranks, host by host, and the hosts + 1 offsets that divide them */
    size_t *blocks, *shares; /* hosts + 1 offsets: into a chunk, and into a vote's data */
} TwoLevel;

static inline int max_hosts(size_t buffer_bytes) { return (int)(buffer_bytes / BLOCK_UNIT / 2); }

/* `host_of` numbers the hosts from 0, without gaps. Of `network` only MPI, the tag and the epoch are set.
 * NULL if there is no memory. `free` releases it. */
TwoLevel *two_level_new(Group *local, Network network, const int *host_of, int size);

/* Any collective of collectives.h but the exchange. `bounds` is NULL where that takes none. */
Outcome two_level_run(TwoLevel *, Call, const char *send, char *recv, const size_t *bounds);

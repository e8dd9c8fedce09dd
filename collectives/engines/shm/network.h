/* Collectives between the hosts' leaders, from MPI's nonblocking messages. Each is polled until it ends. */
#pragma once

#include "collectives.h"

enum { IN_FLIGHT = 3, NETWORK_TAGS = IN_FLIGHT + 1 };

/* The library that mpi4py has loaded. Nothing here is built against one, so any serves. */
typedef struct {
    void (*isend)(void), (*irecv)(void), (*test)(void), (*cancel)(void);
    uintptr_t comm, byte; /* handles: ints in MPICH's family, else pointers */
    bool has_int_handles;
} Mpi;

typedef struct {
    Mpi mpi;
    int first_tag;
    uint32_t epoch; /* tells this group from earlier ones that had its MPI context */
    int host, hosts;
    const int *leaders; /* MPI's rank of each */
    int requests;       /* posted, and not seen to end */
    int error;          /* MPI's first */
} Network;

/* The messages of one round. */
typedef struct {
    union {
        int number;
        void *pointer;
    } requests[4];
    bool is_receive[4];
    int tag, posted, ended;
} Round;

/* What the hosts do with each chunk of a call. */
typedef struct {
    const size_t *blocks; /* the hosts + 1 offsets that divide a chunk among them */
    Kernel *combine;      /* if set, each host first gets the reduction of its block */
    bool gathers;         /* then all get all blocks */
    int root;             /* if neither, all get this host's chunk */
} Route;

typedef struct {
    Round round;
    int rounds_begun;
    bool under_way;
    char *chunk, *scratch;
} Transfer;

/* Transfers that are under way together differ in `lane`, which is below IN_FLIGHT. */
Transfer transfer_of(const Network *, int lane, char *chunk, char *scratch);
/* Goes on as far as it can without waiting. Says whether it got further. */
bool transfer_advance(Network *, const Route *, Transfer *);

/* After an abort. Receives are taken back, or MPI would warn of them as it ends. Sends cannot be. */
void round_abandon(Network *, Round *);

/* A vote's message is this, and then blocks of data. */
typedef struct {
    _Alignas(64) Call call;
    uint32_t epoch;
    bool disagreed;
} Ballot;

/* All learn whether all have the same call, and if so get each host's block: their own, then the next host's,
 * and so on around. `own` is followed by this host's block. It and `inbox` have `room` bytes.
 */
Outcome vote(Network *, Barrier *, Ballot *own, Ballot *inbox, size_t room, const size_t *blocks);

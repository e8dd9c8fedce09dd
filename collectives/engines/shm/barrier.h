/* The barrier on which every step of a collective ends. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { LINE = 128 }; /* processors fetch cache lines in pairs, or have lines this long */

/* In shared memory, and zero at first. */
typedef struct {
    /* Used in turn, so that the end of one barrier does not wake the ranks that wait at the next. */
    _Alignas(LINE) _Atomic uint32_t futex_words[2]; /* sleepers wait for one to change */
    _Atomic uint32_t sleepers[2];
    _Atomic uint32_t aborted_by; /* one more than the first rank that aborted a wait, or 0 */
} BarrierHeader;

typedef enum { DONE, DISAGREED, INTERRUPTED, FAILED, ABORTED } Outcome; /* it is MPI that fails */
typedef enum { KEEP_SLEEPING, POLL_OFTEN, ABORT } WaitAction;

/* One rank's own. */
typedef struct {
    BarrierHeader *header;
    char *slots; /* two for each rank, used in turn */
    size_t slot_bytes;
    int rank, size; /* on this host */
    int group_rank;
    bool oversubscribed; /* there are more ranks than cores, so a peer may need ours */
    uint32_t generation; /* how many barriers this rank has entered */
    /* All ranks are known to be in this call. So none needs this rank's MPI to get there, and `on_wakeup`,
     * which may wait long for the GIL, is seldom called. */
    bool all_in_call;
    /* The call moves so much that a short sleep adds little. So a wait soon stops yielding, which takes
     * time from the threads that compute, and frees the core only for its own scheduling group. */
    bool in_long_call;
    int64_t no_yield_until, no_yield_for;
    WaitAction (*on_wakeup)(void *context, bool long_wait);
    void *context;
} Barrier;

/* It begins with the rank's flag, so that the flag and a short message arrive as one cache line. */
static inline char *slot(const Barrier *self, int rank, uint32_t generation) {
    return self->slots + (2 * (size_t)rank + generation % 2) * self->slot_bytes;
}

/* What a rank wrote before it arrived, all may read once they have seen it arrive. A rank may arrive at two
 * barriers in a row, if it writes nothing between them and then awaits the second. */
void barrier_arrive(Barrier *);
bool barrier_is_full(const Barrier *);
/* Unless the wait is `brief`, the rank sleeps at once. */
Outcome barrier_await(Barrier *, bool brief);
/* Both, for a brief wait. */
Outcome barrier_wait(Barrier *);
/* Ends every wait, now and later. `rank` is the one that the others will name. */
void barrier_abort(Barrier *, int rank);

/* A wait for the network, which has to be polled. It is zero at first. */
typedef struct {
    int64_t began, wakeup_at;
    unsigned polls;
} Polling;

/* Between two polls. It yields, and later sleeps, and ends the wait as a barrier's would end. */
Outcome barrier_pause(Barrier *, Polling *);

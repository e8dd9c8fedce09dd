/* The barrier on which every step of a collective ends. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { LINE = 128 }; /* processors fetch cache lines in pairs, or have lines this long */

/* In shared memory, and zero at first. */
typedef struct {
    _Alignas(LINE) _Atomic uint32_t futex_word; /* sleepers wait for it to change */
    _Atomic uint32_t sleepers;
    _Atomic uint32_t aborted_by; /* one more than the first rank that aborted a wait, or 0 */
} BarrierHeader;

typedef enum { DONE, DISAGREED, INTERRUPTED, ABORTED } Outcome;
typedef enum { KEEP_SLEEPING, POLL_OFTEN, ABORT } WaitAction;

/* One rank's own. */
typedef struct {
    BarrierHeader *header;
    char *slots; /* two for each rank, used in turn */
    size_t slot_bytes;
    int rank, size;
    bool oversubscribed; /* there are more ranks than cores, so a peer may need ours */
    uint32_t generation; /* how many barriers this rank has entered */
    int64_t no_yield_until;
    WaitAction (*on_wakeup)(void *context, bool long_wait);
    void *context;
} Barrier;

/* It begins with the rank's flag, so that the flag and a short message arrive as one cache line. */
static inline char *slot(const Barrier *self, int rank, uint32_t generation) {
    return self->slots + (2 * (size_t)rank + generation % 2) * self->slot_bytes;
}

/* Returns when all have arrived. What a rank wrote before it arrived, all may then read. */
Outcome barrier_wait(Barrier *);
/* Ends every wait, now and later. `rank` is the one that the others will name. */
void barrier_abort(Barrier *, int rank);

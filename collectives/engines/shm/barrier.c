/* A wait spins, then yields, then sleeps on a futex.
 *
 * All ordering comes from C11 atomics, none from x86's strong model. A rank arrives by storing the barrier's
 * generation in its flag, and whoever loads that acquires its writes. A sleeper counts itself and then reads
 * the flags, while a rank sets its flag and then looks for sleepers: all sequentially consistent, so at least
 * one sees the other.
 */
#define _GNU_SOURCE
#include "barrier.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    SPINS = 200,
    /* In nanoseconds. */
    YIELD_FOR = 200 * 1000,
    TIME_SLICE = 1500 * 1000,
    SHORT_SLEEP = 20 * 1000,
    FIRST_SLEEP = 1000 * 1000,
    MAX_SLEEP = 50 * 1000 * 1000,
    LONG_WAIT = 200 * 1000 * 1000,
};

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static inline _Atomic uint32_t *flag(const Barrier *self, int rank) {
    return (_Atomic uint32_t *)slot(self, rank, self->generation - 1);
}

/* The ranks below `seen` are known to have arrived. */
static inline bool all_arrived(const Barrier *self, int *seen) {
    while (*seen < self->size && atomic_load(flag(self, *seen)) == self->generation) ++*seen;
    return *seen == self->size;
}

static void futex_wake(BarrierHeader *header) {
    atomic_fetch_add(&header->futex_word, 1);
    syscall(SYS_futex, &header->futex_word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void barrier_abort(Barrier *self, int rank) {
    uint32_t none = 0;
    atomic_compare_exchange_strong(&self->header->aborted_by, &none, (uint32_t)rank + 1);
    futex_wake(self->header);
}

static void futex_wait(const Barrier *self, int *seen, long nanoseconds) {
    BarrierHeader *header = self->header;
    atomic_fetch_add(&header->sleepers, 1);
    uint32_t word = atomic_load(&header->futex_word);
    struct timespec longest = {.tv_nsec = nanoseconds};
    if (!all_arrived(self, seen))
        syscall(SYS_futex, &header->futex_word, FUTEX_WAIT, word, &longest, NULL, 0);
    atomic_fetch_sub(&header->sleepers, 1);
}

static Outcome wait_for(Barrier *self, int *seen) {
    BarrierHeader *header = self->header;
    for (int spins = self->oversubscribed ? 0 : SPINS; spins > 0; spins--) {
        if (all_arrived(self, seen)) return DONE;
        relax();
    }
    int64_t began = now();
    for (int64_t time = began; time - began < YIELD_FOR && time >= self->no_yield_until;) {
        int64_t before = time;
        sched_yield();
        time = now();
        /* Another process keeps the core for its whole time slice, whereas a woken sleeper takes it back. */
        if (time - before > TIME_SLICE) self->no_yield_until = time + MAX_SLEEP;
        if (all_arrived(self, seen)) return DONE;
    }

    for (long length = FIRST_SLEEP;;) {
        futex_wait(self, seen, length);
        if (all_arrived(self, seen)) return DONE;
        WaitAction action = self->on_wakeup(self->context, now() - began > LONG_WAIT);
        if (action == ABORT) {
            barrier_abort(self, self->rank);
            return INTERRUPTED;
        }
        if (atomic_load(&header->aborted_by)) return ABORTED;
        length = action == POLL_OFTEN ? SHORT_SLEEP : 2 * length < MAX_SLEEP ? 2 * length : MAX_SLEEP;
    }
}

Outcome barrier_wait(Barrier *self) {
    BarrierHeader *header = self->header;
    if (atomic_load(&header->aborted_by)) return ABORTED;
    self->generation++;
    atomic_store(flag(self, self->rank), self->generation);
    int seen = 0;
    if (!all_arrived(self, &seen)) return wait_for(self, &seen);
    if (atomic_load(&header->sleepers)) futex_wake(header);
    return DONE;
}

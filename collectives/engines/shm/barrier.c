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
    POLLS_PER_SLEEP = 16, /* since one poll may move only a little data */
    /* In nanoseconds. */
    YIELD_FOR = 200 * 1000,
    POLL_FOR = 1000 * 1000,
    YIELD_IN_LONG_CALL_FOR = 50 * 1000, /* in place of both */
    MAX_POLL_SLEEP = 500 * 1000,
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
    while (*seen < self->size && (int32_t)(atomic_load(flag(self, *seen)) - self->generation) >= 0) ++*seen;
    return *seen == self->size;
}

static int64_t shorter(int64_t a, int64_t b) { return a < b ? a : b; }

static void futex_wake(BarrierHeader *header, uint32_t turn) {
    atomic_fetch_add(&header->futex_words[turn], 1);
    syscall(SYS_futex, &header->futex_words[turn], FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void barrier_abort(Barrier *self, int rank) {
    uint32_t none = 0;
    atomic_compare_exchange_strong(&self->header->aborted_by, &none, (uint32_t)rank + 1);
    futex_wake(self->header, 0);
    futex_wake(self->header, 1);
}

static void futex_wait(const Barrier *self, int *seen, int64_t nanoseconds) {
    BarrierHeader *header = self->header;
    const uint32_t turn = self->generation % 2;
    atomic_fetch_add(&header->sleepers[turn], 1);
    uint32_t word = atomic_load(&header->futex_words[turn]);
    struct timespec longest = {.tv_nsec = nanoseconds};
    if (!all_arrived(self, seen) && !atomic_load(&header->aborted_by))
        syscall(SYS_futex, &header->futex_words[turn], FUTEX_WAIT, word, &longest, NULL, 0);
    atomic_fetch_sub(&header->sleepers[turn], 1);
}

/* Returns the time. */
static int64_t yield(Barrier *self, int64_t before) {
    sched_yield();
    int64_t time = now();
    if (time - before <= TIME_SLICE) return time;
    /* Another process keeps the core for its whole time slice, whereas a woken sleeper takes it back. It may
     * have been a passing one, so a rank stops yielding for longer only as this repeats. */
    const bool repeats = before - self->no_yield_until < TIME_SLICE;
    self->no_yield_for = repeats ? shorter(4 * self->no_yield_for, MAX_SLEEP) : FIRST_SLEEP;
    self->no_yield_until = time + self->no_yield_for;
    return time;
}

static int64_t first_sleep(const Barrier *self) { return self->all_in_call ? MAX_SLEEP : FIRST_SLEEP; }

/* Sets `next` to the time until it should be called again. */
static Outcome wake_up(Barrier *self, int64_t waited, int64_t *next) {
    WaitAction action = self->on_wakeup(self->context, waited > LONG_WAIT);
    if (action == ABORT) {
        barrier_abort(self, self->group_rank);
        return INTERRUPTED;
    }
    *next = action == POLL_OFTEN ? SHORT_SLEEP : shorter(waited, MAX_SLEEP);
    return atomic_load(&self->header->aborted_by) ? ABORTED : DONE;
}

bool barrier_is_full(const Barrier *self) { return all_arrived(self, &(int){0}); }

void barrier_arrive(Barrier *self) {
    self->generation++;
    atomic_store(flag(self, self->rank), self->generation);
    const uint32_t turn = self->generation % 2;
    if (barrier_is_full(self) && atomic_load(&self->header->sleepers[turn])) futex_wake(self->header, turn);
}

Outcome barrier_await(Barrier *self, bool brief) {
    int seen = 0;
    int spins = brief && !self->oversubscribed ? SPINS : 0;
    while (!all_arrived(self, &seen) && spins-- > 0) relax();
    if (seen == self->size) return DONE;
    const int64_t began = now(), yield_for = self->in_long_call ? YIELD_IN_LONG_CALL_FOR : YIELD_FOR;
    for (int64_t time = began; brief && time - began < yield_for && time >= self->no_yield_until;) {
        time = yield(self, time);
        if (all_arrived(self, &seen)) return DONE;
    }
    for (int64_t length = first_sleep(self);;) {
        futex_wait(self, &seen, length);
        if (all_arrived(self, &seen)) return DONE;
        Outcome outcome = wake_up(self, now() - began, &length);
        if (outcome != DONE) return outcome;
    }
}

Outcome barrier_wait(Barrier *self) {
    if (atomic_load(&self->header->aborted_by)) return ABORTED;
    barrier_arrive(self);
    return barrier_await(self, true);
}

Outcome barrier_pause(Barrier *self, Polling *polling) {
    const int64_t time = now();
    if (!polling->began) *polling = (Polling){.began = time, .wakeup_at = time + first_sleep(self)};
    const int64_t waited = time - polling->began;
    if (time >= polling->wakeup_at || atomic_load(&self->header->aborted_by)) {
        int64_t next = 0;
        Outcome outcome = wake_up(self, waited, &next);
        polling->wakeup_at = now() + next;
        return outcome;
    }
    if (waited < (self->in_long_call ? YIELD_IN_LONG_CALL_FOR : POLL_FOR) && time >= self->no_yield_until)
        yield(self, time);
    else if (++polling->polls % POLLS_PER_SLEEP == 0)
        nanosleep(&(struct timespec){.tv_nsec = shorter(SHORT_SLEEP + waited / 16, MAX_POLL_SLEEP)}, NULL);
    return DONE;
}

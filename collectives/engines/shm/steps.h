/* What the collectives of one level and of two share: a rank's slots, and the steps that fill them. */
#pragma once

#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "collectives.h"

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t divided_up(size_t a, size_t b) { return (a + b - 1) / b; }
static inline size_t rounded_up(size_t a, size_t unit) { return divided_up(a, unit) * unit; }

static inline uint64_t mixed(uint64_t x) {
    x *= 0x9e3779b97f4a7c15u;
    return x ^ x >> 32;
}

static inline uint64_t digest_of(const size_t *bounds, int parts) {
    uint64_t digest = 0;
    for (int part = 1; part <= parts; part++) digest = mixed(digest + bounds[part]);
    return digest;
}

static inline void copy(char *to, const char *from, size_t bytes) {
    if (bytes && to != from) memcpy(to, from, bytes);
}

/* A copy into the caller's result. Going past the cache saves reading each line first. */
static inline void deliver(const Group *self, char *to, const char *from, size_t bytes) {
    size_t done = 0;
#ifdef __SSE2__
    if (self->streams && bytes >= 1024 && to != from) {
        done = -(uintptr_t)to % 64;
        memcpy(to, from, done);
        for (; done + 64 <= bytes; done += 64)
            for (size_t at = done; at < done + 64; at += sizeof(__m128i))
                _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
    }
#endif
    copy(to + done, from + done, bytes - done);
}

/* Before another thread hears that the result is there. */
static inline void end_deliveries(const Group *self) {
#ifdef __SSE2__
    if (self->streams) _mm_sfence();
#endif
}

/* A slot is this cache line, then a buffer. */
typedef struct {
    uint32_t flag;       /* the barrier's */
    bool has_more;       /* to send, in an exchange */
    bool hosts_disagree; /* a leader's word to its host */
    Call call;
    union {
        _Alignas(32) char inline_data[LINE - 32]; /* used in place of the buffer for a few bytes */
        uint64_t balance;                         /* of an exchange */
    };
} SlotHeader;
_Static_assert(sizeof(SlotHeader) == LINE, "a buffer starts on a line");

static inline SlotHeader *header_to_fill(const Group *self) {
    return (SlotHeader *)slot(&self->barrier, self->barrier.rank, self->barrier.generation);
}

static inline const SlotHeader *filled_header(const Group *self, int rank) {
    return (SlotHeader *)slot(&self->barrier, rank, self->barrier.generation - 1);
}

static inline char *buffer_to_fill(const Group *self) { return (char *)(header_to_fill(self) + 1); }

static inline const char *filled_buffer(const Group *self, int rank) {
    return (const char *)(filled_header(self, rank) + 1);
}

static inline void begin(Group *self, Call call) {
    self->call = header_to_fill(self)->call = call;
    self->barrier.all_in_call = false;
}

/* After a call's first barrier. */
static inline bool calls_match(const Group *self) {
    for (int rank = 0; rank < self->barrier.size; rank++)
        if (memcmp(&filled_header(self, rank)->call, &self->call, sizeof(Call))) return false;
    return true;
}

/* Before a disagreement no rank has written to the caller's memory, and after it they are still in step. */
static inline Outcome end_step(Group *self) {
    Outcome outcome = barrier_wait(&self->barrier);
    if (outcome != DONE || self->barrier.all_in_call) return outcome;
    self->barrier.all_in_call = calls_match(self);
    return self->barrier.all_in_call ? DONE : DISAGREED;
}

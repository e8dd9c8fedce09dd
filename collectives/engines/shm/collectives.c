/* Double buffering: each rank has two buffers in the segment, and only it writes to them. In a step it fills
 * one, which the others read in the next step, while it fills the other. So one barrier a step is enough.
 *
 * Every element is combined in rank order, whatever the size and whoever does it: all ranks get the same
 * bits, in every run.
 */
#include "collectives.h"

#include <string.h>

/* Up to this many bytes from all ranks together, each reduces everything itself and saves a barrier. */
#ifndef ONE_STEP_BYTES
#define ONE_STEP_BYTES (64 * 1024)
#endif

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static void copy(char *to, const char *from, size_t bytes) {
    if (bytes && to != from) memcpy(to, from, bytes);
}

/* A slot is this cache line, then a buffer. */
typedef struct {
    uint32_t flag; /* the barrier's */
    Call call;
    _Alignas(32) char inline_data[LINE - 32]; /* used in place of the buffer for a few bytes */
} SlotHeader;
_Static_assert(sizeof(SlotHeader) == LINE, "a buffer starts on a line");

size_t segment_offset(int rank, size_t buffer_bytes) {
    return sizeof(BarrierHeader) + 2 * (size_t)rank * (LINE + buffer_bytes);
}

void group_attach(Group *self, void *segment, size_t buffer_bytes) {
    self->barrier.header = segment;
    self->barrier.slots = (char *)segment + sizeof(BarrierHeader);
    self->barrier.slot_bytes = LINE + buffer_bytes;
    self->buffer_bytes = buffer_bytes;
}

static SlotHeader *header_to_fill(const Group *self) {
    return (SlotHeader *)slot(&self->barrier, self->barrier.rank, self->barrier.generation);
}

static const SlotHeader *filled_header(const Group *self, int rank) {
    return (SlotHeader *)slot(&self->barrier, rank, self->barrier.generation - 1);
}

static char *buffer_to_fill(const Group *self) { return (char *)(header_to_fill(self) + 1); }

static const char *filled_buffer(const Group *self, int rank) {
    return (const char *)(filled_header(self, rank) + 1);
}

static void begin(Group *self, Call call) {
    self->call = header_to_fill(self)->call = call;
    self->agreed = false;
}

/* Before a disagreement no rank has written to the caller's memory, and after it they are still in step. */
static Outcome end_step(Group *self) {
    Outcome outcome = barrier_wait(&self->barrier);
    if (outcome != DONE || self->agreed) return outcome;
    for (int rank = 0; rank < self->barrier.size; rank++)
        if (memcmp(&filled_header(self, rank)->call, &self->call, sizeof(Call))) return DISAGREED;
    self->agreed = true;
    return DONE;
}

Outcome agree(Group *self, Call call) {
    begin(self, call);
    return end_step(self);
}

/* The ranks' parts of an array, each cut into chunks. */
typedef struct {
    const size_t *bounds;
    size_t chunk_bytes;
    long chunks; /* in the longest part, and at least one */
    uint64_t digest;
} Division;

static Division divide(const size_t *bounds, int parts, size_t chunk_bytes) {
    size_t longest = 1;
    uint64_t digest = 0;
    for (int part = 0; part < parts; part++) {
        size_t length = bounds[part + 1] - bounds[part];
        longest = length > longest ? length : longest;
        digest = (digest + length) * 0x9e3779b97f4a7c15u;
    }
    return (Division){bounds, chunk_bytes, (long)((longest - 1) / chunk_bytes + 1), digest};
}

typedef struct {
    size_t start, bytes; /* in the whole array */
} Chunk;

/* Empty before a part's first chunk and after its last. */
static Chunk chunk_of(const Division *division, int part, long index) {
    size_t start = division->bounds[part] + (size_t)index * division->chunk_bytes,
           end = division->bounds[part + 1];
    return index < 0 || start >= end ? (Chunk){0, 0}
                                     : (Chunk){start, least(division->chunk_bytes, end - start)};
}

/* A pipeline, with a cell for each rank in a buffer. In step k a rank writes chunk k of the others' parts,
 * reduces chunk k - 1 of its own, and, if `everywhere`, collects chunk k - 2 of theirs from their own cells.
 * Its own input never passes through the segment.
 */
static Outcome reduce_in_parts(Group *self, const char *send, char *recv, const Division *division,
                               bool everywhere) {
    const int me = self->barrier.rank, size = self->barrier.size;
    const size_t cell = division->chunk_bytes;
    for (long step = 0;; step++) {
        char *buffer = buffer_to_fill(self);
        for (int turn = 1; turn < size; turn++) {
            int peer = (me + turn) % size;
            Chunk outgoing = chunk_of(division, peer, step), done = chunk_of(division, peer, step - 2);
            if (outgoing.bytes) copy(buffer + (size_t)peer * cell, send + outgoing.start, outgoing.bytes);
            if (everywhere && done.bytes)
                copy(recv + done.start, filled_buffer(self, peer) + (size_t)peer * cell, done.bytes);
        }
        Chunk own = chunk_of(division, me, step - 1);
        if (own.bytes) {
            const void *sources[MAX_RANKS];
            for (int rank = 0; rank < size; rank++)
                sources[rank] = rank == me ? send + own.start : filled_buffer(self, rank) + (size_t)me * cell;
            char *result = recv + (own.start - (everywhere ? 0 : division->bounds[me]));
            REDUCTIONS[self->call.reduction].run(result, sources, size, own.bytes);
            if (everywhere) copy(buffer + (size_t)me * cell, result, own.bytes);
        }
        if (step == division->chunks + everywhere) return DONE;
        Outcome outcome = end_step(self);
        if (outcome != DONE) return outcome;
    }
}

/* A whole number of lines, and so of any dtype's elements. */
static size_t cell_bytes(const Group *self) {
    return self->buffer_bytes / (size_t)self->barrier.size / LINE * LINE;
}

Outcome all_reduce(Group *self, const char *send, char *recv, size_t bytes, int reduction) {
    const int size = self->barrier.size;
    begin(self, (Call){.kind = ALL_REDUCE, .reduction = (uint16_t)reduction, .bytes = bytes});
    if (bytes <= least(self->buffer_bytes, ONE_STEP_BYTES / (size_t)size)) {
        bool is_inline = bytes <= sizeof((SlotHeader *)0)->inline_data;
        copy(is_inline ? header_to_fill(self)->inline_data : buffer_to_fill(self), send, bytes);
        Outcome outcome = end_step(self);
        if (outcome != DONE || !bytes) return outcome;
        const void *sources[MAX_RANKS];
        for (int rank = 0; rank < size; rank++)
            sources[rank] = is_inline ? filled_header(self, rank)->inline_data : filled_buffer(self, rank);
        REDUCTIONS[reduction].run(recv, sources, size, bytes);
        return DONE;
    }
    size_t bounds[MAX_RANKS + 1], part = ((bytes - 1) / (size_t)size / LINE + 1) * LINE;
    for (int rank = 0; rank <= size; rank++) bounds[rank] = least((size_t)rank * part, bytes);
    Division division = divide(bounds, size, cell_bytes(self));
    return reduce_in_parts(self, send, recv, &division, true);
}

Outcome reduce_scatter(Group *self, const char *send, char *recv, const size_t *bounds, int reduction) {
    const int size = self->barrier.size;
    Division division = divide(bounds, size, cell_bytes(self));
    begin(self,
          (Call){REDUCE_SCATTER, (uint16_t)reduction, .bytes = bounds[size], .division = division.digest});
    return reduce_in_parts(self, send, recv, &division, false);
}

/* Each rank's part, a buffer at a time, to all. */
static Outcome share_parts(Group *self, Call call, const char *send, char *recv, const size_t *bounds) {
    const int me = self->barrier.rank, size = self->barrier.size;
    Division division = divide(bounds, size, self->buffer_bytes);
    call.bytes = bounds[size];
    call.division = division.digest;
    begin(self, call);
    for (long step = 0; step < division.chunks; step++) {
        Chunk own = chunk_of(&division, me, step);
        const char *source = own.bytes ? send + (own.start - bounds[me]) : NULL;
        copy(buffer_to_fill(self), source, own.bytes);
        Outcome outcome = end_step(self);
        if (outcome != DONE) return outcome;
        for (int turn = 0; turn < size; turn++) {
            int rank = (me + turn) % size;
            Chunk chunk = chunk_of(&division, rank, step);
            if (chunk.bytes)
                copy(recv + chunk.start, rank == me ? source : filled_buffer(self, rank), chunk.bytes);
        }
    }
    return DONE;
}

Outcome all_gather(Group *self, const char *send, char *recv, const size_t *bounds) {
    return share_parts(self, (Call){.kind = ALL_GATHER}, send, recv, bounds);
}

Outcome broadcast(Group *self, const char *send, char *recv, size_t bytes, int root) {
    size_t bounds[MAX_RANKS + 1];
    for (int rank = 0; rank <= self->barrier.size; rank++) bounds[rank] = rank > root ? bytes : 0;
    return share_parts(self, (Call){.kind = BROADCAST, .root = (uint32_t)root}, send, recv, bounds);
}

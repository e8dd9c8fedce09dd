/* Double buffering: each rank has two buffers in the segment, and only it writes to them. In a step it fills
 * one, which the others read in the next step, while it fills the other. So one barrier a step is enough.
 * Two reductions depart from that between their first barrier and their last: they add into the lines that
 * they read, so that fewer pass between the cores.
 *
 * Every element is combined in rank order, whatever the size and whoever does it: all ranks get the same
 * bits, in every run.
 */
#include "steps.h"

/* Up to this many bytes from all ranks together, each reduces everything itself and saves a barrier. */
#ifndef ONE_STEP_BYTES
#define ONE_STEP_BYTES (64 * 1024)
#endif

size_t segment_offset(int rank, size_t buffer_bytes) {
    return sizeof(BarrierHeader) + 2 * (size_t)rank * (LINE + buffer_bytes);
}

void group_attach(Group *self, void *segment, size_t buffer_bytes) {
    self->barrier.header = segment;
    self->barrier.slots = (char *)segment + sizeof(BarrierHeader);
    self->barrier.slot_bytes = LINE + buffer_bytes;
    self->buffer_bytes = buffer_bytes;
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
} Division;

static Division divide(const size_t *bounds, int parts, size_t chunk_bytes) {
    size_t longest = 1;
    for (int part = 0; part < parts; part++) {
        size_t length = bounds[part + 1] - bounds[part];
        longest = length > longest ? length : longest;
    }
    return (Division){bounds, chunk_bytes, (long)((longest - 1) / chunk_bytes + 1)};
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
            if (everywhere && recv && done.bytes)
                deliver(self, recv + done.start, filled_buffer(self, peer) + (size_t)peer * cell, done.bytes);
        }
        Chunk own = chunk_of(division, me, step - 1);
        if (own.bytes) {
            const void *sources[MAX_RANKS];
            for (int rank = 0; rank < size; rank++)
                sources[rank] = rank == me ? send + own.start : filled_buffer(self, rank) + (size_t)me * cell;
            char *result = everywhere ? buffer + (size_t)me * cell : recv + (own.start - division->bounds[me]);
            REDUCTIONS[self->call.reduction].run(result, sources, size, own.bytes);
            if (everywhere && recv) deliver(self, recv + own.start, result, own.bytes);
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

/* For two ranks. A step puts the result of the last one's chunk in its place, for its writer to collect. The
 * three jobs alternate in small pieces, so that the memory's reads and writes overlap.
 */
static Outcome reduce_in_pair(Group *self, const char *send, char *recv, const size_t *bounds) {
    enum { PIECE = 4096 };
    const int me = self->barrier.rank, peer = 1 - me;
    const Division division = divide(bounds, 2, cell_bytes(self));
    for (long step = 0;; step++) {
        const Chunk outgoing = chunk_of(&division, peer, step), own = chunk_of(&division, me, step - 1);
        const Chunk done = chunk_of(&division, peer, step - 2);
        char *buffer = buffer_to_fill(self), *theirs = (char *)filled_buffer(self, peer);
        for (size_t at = 0; at < outgoing.bytes || at < own.bytes || at < done.bytes; at += PIECE) {
            if (at < done.bytes && recv)
                deliver(self, recv + done.start + at, buffer + at, least(PIECE, done.bytes - at));
            if (at < outgoing.bytes)
                copy(buffer + at, send + outgoing.start + at, least(PIECE, outgoing.bytes - at));
            if (at >= own.bytes) continue;
            const size_t bytes = least(PIECE, own.bytes - at);
            const void *sources[2];
            sources[me] = send + own.start + at;
            sources[peer] = theirs + at;
            REDUCTIONS[self->call.reduction].run(theirs + at, sources, 2, bytes);
            if (recv) deliver(self, recv + own.start + at, theirs + at, bytes);
        }
        if (step == division.chunks + 1) return DONE;
        Outcome outcome = end_step(self);
        if (outcome != DONE) return outcome;
    }
}

/* The first chunk's is rank 0's own. A buffer comes round again only when all have read it. */
static char *chain_buffer(const Group *self, uint32_t first_generation, long chunk) {
    const int owner = (int)(chunk / 2 % (self->barrier.size / 2 + 1));
    return slot(&self->barrier, owner, first_generation + (uint32_t)chunk) + LINE;
}

/* Rank r adds its input to chunk k in step k + r, and all collect it after the last rank has. That saves a copy
 * of each input, but keeps all ranks busy only if there are many chunks.
 */
static Outcome reduce_in_chain(Group *self, const char *send, char *recv, size_t chunk_bytes) {
    const int me = self->barrier.rank, size = self->barrier.size;
    const uint32_t first = self->barrier.generation;
    const Reduction *reduction = &REDUCTIONS[self->call.reduction];
    const size_t bounds[] = {0, self->call.bytes};
    const Division division = divide(bounds, 1, chunk_bytes);
    const bool is_last = me == size - 1;
    Outcome outcome = DONE;
    /* The last step has a barrier too, or the next call could write to a buffer that is still being read. */
    for (long step = 0; step < division.chunks + size && outcome == DONE; step++) {
        const long finished = step - size + is_last;
        const Chunk own = chunk_of(&division, 0, step - me), done = chunk_of(&division, 0, finished);
        if (own.bytes) {
            char *total = chain_buffer(self, first, step - me);
            const void *sources[] = {total, send + own.start};
            if (me == 0)
                copy(total, send + own.start, own.bytes);
            else
                reduction->partial(total, sources, 2, own.bytes);
            if (is_last && reduction->finish) reduction->finish(total, total, own.bytes, size);
        }
        if (done.bytes && recv) deliver(self, recv + done.start, chain_buffer(self, first, finished), done.bytes);
        outcome = end_step(self);
    }
    return outcome;
}

static Outcome reduce_whole(Group *self, Call call, const char *send, char *recv) {
    const int size = self->barrier.size;
    const size_t bytes = call.bytes;
    begin(self, call);
    if (bytes <= least(self->buffer_bytes, ONE_STEP_BYTES / (size_t)size)) {
        bool is_inline = bytes <= sizeof((SlotHeader *)0)->inline_data;
        copy(is_inline ? header_to_fill(self)->inline_data : buffer_to_fill(self), send, bytes);
        Outcome outcome = end_step(self);
        if (outcome != DONE || !bytes || !recv) return outcome;
        const void *sources[MAX_RANKS];
        for (int rank = 0; rank < size; rank++)
            sources[rank] = is_inline ? filled_header(self, rank)->inline_data : filled_buffer(self, rank);
        REDUCTIONS[call.reduction].run(recv, sources, size, bytes);
        return DONE;
    }
    /* Four chunks for each rank that can run at once. */
    const size_t running = least((size_t)size, self->cores > 0 ? (size_t)self->cores : 1);
    const size_t chunk_bytes = least(self->buffer_bytes, rounded_up(bytes / running / 4, LINE));
    if (size > 2 && !REDUCTIONS[call.reduction].widen && 8 * chunk_bytes >= self->buffer_bytes)
        return reduce_in_chain(self, send, recv, chunk_bytes);
    size_t bounds[MAX_RANKS + 1], part = ((bytes - 1) / (size_t)size / LINE + 1) * LINE;
    for (int rank = 0; rank <= size; rank++) bounds[rank] = least((size_t)rank * part, bytes);
    if (size == 2) return reduce_in_pair(self, send, recv, bounds);
    Division division = divide(bounds, size, cell_bytes(self));
    return reduce_in_parts(self, send, recv, &division, true);
}

Outcome all_reduce(Group *self, const char *send, char *recv, size_t bytes, int reduction) {
    return reduce_whole(self, (Call){ALL_REDUCE, (uint16_t)reduction, .bytes = bytes}, send, recv);
}

Outcome reduce(Group *self, const char *send, char *recv, size_t bytes, int reduction, int root) {
    return reduce_whole(self, (Call){REDUCE, (uint16_t)reduction, (uint32_t)root, bytes}, send, recv);
}

Outcome reduce_scatter(Group *self, const char *send, char *recv, const size_t *bounds, int reduction) {
    const int size = self->barrier.size;
    Division division = divide(bounds, size, cell_bytes(self));
    begin(self, (Call){REDUCE_SCATTER, (uint16_t)reduction, .bytes = bounds[size],
                       .division = digest_of(bounds, size)});
    return reduce_in_parts(self, send, recv, &division, false);
}

/* Each rank's part, a buffer at a time, to all. */
static Outcome share_parts(Group *self, Call call, const char *send, char *recv, const size_t *bounds) {
    const int me = self->barrier.rank, size = self->barrier.size;
    Division division = divide(bounds, size, self->buffer_bytes);
    call.bytes = bounds[size];
    call.division = digest_of(bounds, size);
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
                deliver(self, recv + chunk.start, rank == me ? source : filled_buffer(self, rank), chunk.bytes);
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

static uint64_t transfer_digest(int sender, int receiver, size_t bytes) {
    return mixed(mixed((uint64_t)(sender * MAX_RANKS + receiver + 1)) + bytes);
}

/* A buffer begins with the offsets of its pieces, one for each rank. Those that still lack data share the
 * rest, so a gather or a scatter uses all of it. Says whether there is more to send.
 */
static bool pack(const Group *self, Span *sends) {
    const int me = self->barrier.rank, size = self->barrier.size;
    size_t waiting = 0, at = rounded_up((size_t)(size + 1) * sizeof(uint32_t), LINE);
    for (int peer = 0; peer < size; peer++) waiting += peer != me && sends[peer].bytes;
    const size_t share = waiting ? (self->buffer_bytes - at) / waiting / (LINE / 2) * (LINE / 2) : 0;
    uint32_t *offsets = (uint32_t *)buffer_to_fill(self);
    bool more = false;
    for (int peer = 0; peer < size; peer++) {
        offsets[peer] = (uint32_t)at;
        if (peer == me || !sends[peer].bytes) continue;
        size_t bytes = least(share, sends[peer].bytes);
        copy(buffer_to_fill(self) + at, sends[peer].data, bytes);
        sends[peer] = (Span){sends[peer].data + bytes, sends[peer].bytes - bytes};
        more |= sends[peer].bytes > 0;
        at += bytes;
    }
    offsets[size] = (uint32_t)at;
    return more;
}

Outcome exchange(Group *self, Span *sends, Span *recvs) {
    const int me = self->barrier.rank, size = self->barrier.size;
    begin(self, (Call){.kind = EXCHANGE});
    /* Summed over the ranks, the two ends of each transfer cancel. */
    uint64_t balance = 0;
    for (int peer = 0; peer < size; peer++)
        balance += transfer_digest(me, peer, sends[peer].bytes) - transfer_digest(peer, me, recvs[peer].bytes);
    header_to_fill(self)->balance = balance;
    for (bool first = true, more = true; more; first = false) {
        header_to_fill(self)->has_more = pack(self, sends);
        Outcome outcome = end_step(self);
        if (outcome != DONE) return outcome;
        if (first) {
            for (int turn = 1; turn < size; turn++) balance += filled_header(self, (me + turn) % size)->balance;
            if (balance) return DISAGREED;
            copy(recvs[me].data, sends[me].data, least(sends[me].bytes, recvs[me].bytes));
        }
        more = false;
        for (int turn = 0; turn < size; turn++) {
            const int peer = (me + turn) % size;
            const uint32_t *offsets = (const uint32_t *)filled_buffer(self, peer);
            size_t bytes = least(offsets[me + 1] - offsets[me], recvs[peer].bytes);
            more |= filled_header(self, peer)->has_more;
            if (!bytes) continue;
            copy(recvs[peer].data, filled_buffer(self, peer) + offsets[me], bytes);
            recvs[peer] = (Span){recvs[peer].data + bytes, recvs[peer].bytes - bytes};
        }
    }
    return DONE;
}

/* A call begins with a vote, in which the leaders compare it. Small data travels inside the vote. The rest
 * goes through a pipeline of chunks, so that a host's ranks copy and reduce while its leader sends.
 *
 * MPI sees only the segment, never the caller's memory, so an abandoned transfer harms nothing.
 */
#include "two_level.h"

#include <stdlib.h>

#include "steps.h"

/* A vote carries a call's data if no leader then receives more than this, or reduces more than that alone. */
#ifndef VOTE_BYTES
#define VOTE_BYTES (128 * 1024)
#endif
#define LEADER_REDUCES_BYTES (8 * VOTE_BYTES)

TwoLevel *two_level_new(Group *local, Network network, const int *host_of, int size) {
    int hosts = 0;
    for (int rank = 0; rank < size; rank++) hosts = host_of[rank] < hosts ? hosts : host_of[rank] + 1;
    const size_t offsets = (size_t)hosts + 1, ranks = (size_t)size;
    TwoLevel *self = calloc(1, sizeof *self + 2 * offsets * sizeof(size_t) + 2 * (offsets + ranks) * sizeof(int));
    if (!self) return NULL;
    *self = (TwoLevel){local, network, size, .blocks = (size_t *)(self + 1)};
    self->shares = self->blocks + offsets;
    self->host_of = memcpy(self->shares + offsets, host_of, ranks * sizeof(int));
    self->members = self->host_of + ranks;
    self->firsts = self->members + ranks;
    int *leaders = self->firsts + offsets;
    /* A counting sort. Each host's offset begins as its end, and moves down as its ranks are placed. */
    for (int rank = 0; rank < size; rank++)
        if (++self->firsts[host_of[rank]] > self->largest_host) self->largest_host++;
    for (int host = 1; host <= hosts; host++) self->firsts[host] += self->firsts[host - 1];
    for (int rank = size - 1; rank >= 0; rank--)
        self->members[--self->firsts[host_of[rank]]] = leaders[host_of[rank]] = rank;
    self->network.host = host_of[local->barrier.group_rank];
    self->network.hosts = hosts;
    self->network.leaders = leaders;
    return self;
}

static bool is_leader(const TwoLevel *self) { return self->local->barrier.rank == 0; }

static char *host_buffer(const TwoLevel *self, long index) {
    const Barrier *barrier = &self->local->barrier;
    return slot(barrier, barrier->size, 0) + (size_t)index * self->local->buffer_bytes;
}

static char *chunk_buffer(const TwoLevel *self, long chunk) { return host_buffer(self, chunk % CHUNK_BUFFERS); }

/* A call, cut into chunks that all have the same blocks. In an all-reduce or a broadcast a chunk is a stretch
 * of the array. Otherwise each host's block is a stretch of its ranks' parts, joined. Blocks may end in padding.
 */
typedef struct {
    Call call;
    const char *send;
    char *recv;
    const size_t *bounds;
    Reduction reduction; /* zero if there is none */
    size_t scale;        /* bytes in a chunk for each of the caller's */
    long chunks;
    size_t chunk_bytes;
} Plan;

static size_t part_bytes(const Plan *plan, int rank) { return plan->bounds[rank + 1] - plan->bounds[rank]; }

static void cut_into_chunks(TwoLevel *self, Plan *plan) {
    const size_t hosts = (size_t)self->network.hosts, total = plan->call.bytes * plan->scale;
    const size_t room = self->local->buffer_bytes;
    size_t chunks = plan->bounds ? divided_up(total, room - hosts * BLOCK_UNIT)
                                 : divided_up(divided_up(total, hosts), room / hosts / BLOCK_UNIT * BLOCK_UNIT);
    chunks += !chunks;
    for (size_t host = 0; host < hosts; host++) {
        size_t bytes = plan->bounds ? 0 : divided_up(total, hosts);
        for (int place = self->firsts[host]; plan->bounds && place < self->firsts[host + 1]; place++)
            bytes += part_bytes(plan, self->members[place]) * plan->scale;
        self->blocks[host + 1] = self->blocks[host] + rounded_up(divided_up(bytes, chunks), BLOCK_UNIT);
    }
    plan->chunks = (long)chunks;
    plan->chunk_bytes = self->blocks[hosts];
}

/* Between `place` in a chunk and `offset` in the caller's array, in whose bytes the length is. */
typedef void Move(const TwoLevel *, const Plan *, char *place, size_t offset, size_t bytes);

static void load(const TwoLevel *self, const Plan *plan, char *place, size_t offset, size_t bytes) {
    if (plan->reduction.widen)
        plan->reduction.widen(place, plan->send + offset, bytes, self->size);
    else
        copy(place, plan->send + offset, bytes);
}

static void store(const TwoLevel *self, const Plan *plan, char *place, size_t offset, size_t bytes) {
    if (plan->reduction.finish)
        plan->reduction.finish(plan->recv + offset, place, bytes, self->size);
    else
        deliver(self->local, plan->recv + offset, place, bytes);
}

/* Of a chunk that is a stretch of the array, what lies between two offsets. */
static void move_stretch(const TwoLevel *self, const Plan *plan, Move *move, char *buffer, long chunk,
                         size_t from, size_t to) {
    const size_t start = (size_t)chunk * plan->chunk_bytes, total = plan->call.bytes * plan->scale;
    const size_t stop = least(start + to, total);
    if (start + from < stop)
        move(self, plan, buffer + from, (start + from) / plan->scale, (stop - start - from) / plan->scale);
}

/* With `own_part` the caller's array is this rank's part alone, where there are parts. */
static void move_chunk(const TwoLevel *self, const Plan *plan, Move *move, char *buffer, long chunk,
                       bool own_part) {
    if (!plan->bounds) {
        move_stretch(self, plan, move, buffer, chunk, 0, plan->chunk_bytes);
        return;
    }
    const int first = own_part ? self->network.host : 0, last = own_part ? first : self->network.hosts - 1;
    for (int host = first; host <= last; host++) {
        const size_t block = self->blocks[host + 1] - self->blocks[host], from = (size_t)chunk * block;
        size_t end = 0; /* like `from`, in the host's joined parts */
        for (int place = self->firsts[host]; place < self->firsts[host + 1]; place++) {
            const int rank = self->members[place];
            const size_t begin = end, start = begin > from ? begin : from;
            end += part_bytes(plan, rank) * plan->scale;
            const size_t stop = least(end, from + block);
            if (start >= stop || (own_part && rank != self->local->barrier.group_rank)) continue;
            move(self, plan, buffer + self->blocks[host] + (start - from),
                 (own_part ? 0 : plan->bounds[rank]) + (start - begin) / plan->scale,
                 (stop - start) / plan->scale);
        }
    }
}

static bool is_root(const TwoLevel *self, const Plan *plan) {
    return plan->call.kind == BROADCAST && (int)plan->call.root == self->local->barrier.group_rank;
}

static void load_chunk(const TwoLevel *self, const Plan *plan, char *buffer, long chunk) {
    if (plan->call.kind != BROADCAST || is_root(self, plan))
        move_chunk(self, plan, load, buffer, chunk, plan->call.kind == ALL_GATHER);
}

static void store_chunk(const TwoLevel *self, const Plan *plan, char *buffer, long chunk) {
    if (plan->recv && (!is_root(self, plan) || plan->send != plan->recv))
        move_chunk(self, plan, store, buffer, chunk, plan->call.kind == REDUCE_SCATTER);
}

/* The vote. Where it carries the call's only chunk, that ends up in the first chunk buffer. */

/* Of the only chunk, without the padding at its end. */
static size_t used_bytes(const Plan *plan) {
    return plan->bounds ? plan->chunk_bytes : plan->call.bytes * plan->scale;
}

static bool fits_in_vote(const TwoLevel *self, const Plan *plan) {
    const size_t bytes = rounded_up(used_bytes(plan), BLOCK_UNIT), hosts = (size_t)self->network.hosts;
    const size_t room = self->local->buffer_bytes - sizeof(Ballot);
    if (plan->chunks > 1) return false;
    if (!plan->reduction.partial) return bytes <= least(VOTE_BYTES, room);
    return bytes * (hosts - 1) <= VOTE_BYTES && bytes * hosts <= room &&
           bytes * (size_t)self->largest_host <= LEADER_REDUCES_BYTES;
}

/* Returns the offsets that divide the vote's data among the hosts. */
static const size_t *shares_of(TwoLevel *self, const Plan *plan) {
    if (plan->call.kind == ALL_GATHER) return self->blocks;
    for (int host = 0; host < self->network.hosts; host++) {
        bool has_data = plan->call.kind != BROADCAST || host == self->host_of[plan->call.root];
        self->shares[host + 1] = self->shares[host] + has_data * rounded_up(used_bytes(plan), BLOCK_UNIT);
    }
    return self->shares;
}

/* From the chunks that this host's ranks have loaded. */
static void collect_share(const TwoLevel *self, const Plan *plan, char *share) {
    const int size = self->local->barrier.size, *ranks = self->members + self->firsts[self->network.host];
    const char *loaded[MAX_RANKS];
    for (int place = 0; place < size; place++) loaded[place] = filled_buffer(self->local, place);
    if (plan->reduction.partial) {
        plan->reduction.partial(share, (const void *const *)loaded, size, used_bytes(plan));
        return;
    }
    size_t at = 0;
    for (int place = 0; place < size; place++) {
        const size_t bytes = plan->bounds ? part_bytes(plan, ranks[place])
                                          : ranks[place] == (int)plan->call.root ? plan->call.bytes : 0;
        copy(share + at, loaded[place] + (plan->bounds ? self->blocks[self->network.host] : 0) + at, bytes);
        at += bytes;
    }
}

/* `data` begins with this host's share. Every leader combines them in the hosts' order. */
static void merge_shares(const TwoLevel *self, const Plan *plan, const char *data, const size_t *shares) {
    const size_t before = shares[self->network.host], rest = shares[self->network.hosts] - before;
    char *chunk = chunk_buffer(self, 0);
    if (!plan->reduction.partial) {
        copy(chunk, data + rest, before);
        copy(chunk + before, data, rest);
        return;
    }
    const void *sources[2];
    for (int host = 0; host < self->network.hosts; host++) {
        sources[host > 0] = data + (shares[host] < before ? rest + shares[host] : shares[host] - before);
        if (host == 0) continue;
        plan->reduction.partial(chunk, sources, 2, used_bytes(plan));
        sources[0] = chunk;
    }
}

/* `plan` is NULL unless the vote carries data. */
static Outcome lead_vote(TwoLevel *self, const Plan *plan) {
    Group *local = self->local;
    Outcome outcome = barrier_await(&local->barrier, true);
    if (outcome != DONE) return outcome;
    Ballot *own = (Ballot *)host_buffer(self, CHUNK_BUFFERS);
    Ballot *inbox = (Ballot *)host_buffer(self, CHUNK_BUFFERS + 1);
    *own = (Ballot){local->call, .disagreed = !calls_match(local)};
    const size_t *shares = plan && !own->disagreed ? shares_of(self, plan) : NULL;
    if (shares) collect_share(self, plan, (char *)(own + 1));
    outcome = vote(&self->network, &local->barrier, own, inbox, local->buffer_bytes, shares);
    if (outcome != DONE) return outcome;
    if (shares && !own->disagreed) merge_shares(self, plan, (char *)(own + 1), shares);
    header_to_fill(local)->hosts_disagree = own->disagreed;
    return DONE;
}

static Outcome agree_with_all(TwoLevel *self, Call call, const Plan *plan) {
    Group *local = self->local;
    begin(local, call);
    if (plan) load_chunk(self, plan, buffer_to_fill(local), 0);
    barrier_arrive(&local->barrier);
    Outcome outcome = is_leader(self) ? lead_vote(self, plan) : DONE;
    if (outcome == DONE) outcome = barrier_wait(&local->barrier);
    if (outcome != DONE) return outcome;
    if (filled_header(local, 0)->hosts_disagree) return DISAGREED;
    local->barrier.all_in_call = true;
    if (plan) store_chunk(self, plan, chunk_buffer(self, 0), 0);
    return DONE;
}

/* The pipeline. A leader has the network to serve, so the others reduce: each a cell of every chunk. */

static size_t cell_offset(const TwoLevel *self, const Plan *plan, int rank) {
    const size_t cell = rounded_up(divided_up(plan->chunk_bytes, (size_t)self->local->barrier.size - 1), LINE);
    return least((size_t)(rank - 1) * cell, plan->chunk_bytes);
}

/* Then a rank's own cell need not pass through the segment. */
static bool reduces_from_array(const Plan *plan) { return !plan->bounds && !plan->reduction.widen; }

static void write_chunk(const TwoLevel *self, const Plan *plan, long chunk) {
    const int me = self->local->barrier.rank;
    char *own = buffer_to_fill(self->local);
    if (is_leader(self) || !plan->reduction.partial) {
        load_chunk(self, plan, chunk_buffer(self, chunk), chunk);
    } else if (reduces_from_array(plan)) {
        move_stretch(self, plan, load, own, chunk, 0, cell_offset(self, plan, me));
        move_stretch(self, plan, load, own, chunk, cell_offset(self, plan, me + 1), plan->chunk_bytes);
    } else {
        load_chunk(self, plan, own, chunk);
    }
}

static void reduce_cell(const TwoLevel *self, const Plan *plan, long chunk) {
    const int me = self->local->barrier.rank, size = self->local->barrier.size;
    const size_t start = (size_t)chunk * plan->chunk_bytes, from = cell_offset(self, plan, me);
    size_t to = cell_offset(self, plan, me + 1);
    const void *sources[MAX_RANKS];
    sources[0] = chunk_buffer(self, chunk) + from;
    for (int rank = 1; rank < size; rank++) sources[rank] = filled_buffer(self->local, rank) + from;
    if (reduces_from_array(plan)) {
        if (start + from >= plan->call.bytes) return;
        to = least(to, plan->call.bytes - start);
        sources[me] = plan->send + start + from;
    }
    plan->reduction.partial(chunk_buffer(self, chunk) + from, sources, size, to - from);
}

/* A leader arrives at the step's barrier once `due` has ended, and serves the network until all have. */
static Outcome end_leaders_step(TwoLevel *self, const Route *route, Transfer *transfers, const Transfer *due) {
    Barrier *barrier = &self->local->barrier;
    Outcome outcome = DONE;
    bool has_arrived = false;
    for (Polling polling = {0}; outcome == DONE;) {
        bool is_busy = false;
        for (int lane = 0; lane < IN_FLIGHT; lane++) {
            if (transfer_advance(&self->network, route, &transfers[lane])) polling = (Polling){0};
            is_busy |= transfers[lane].under_way;
        }
        if (self->network.error) return FAILED;
        if (!has_arrived && !(due && due->under_way)) {
            barrier_arrive(barrier);
            has_arrived = true;
        }
        if (has_arrived && (!is_busy || barrier_is_full(barrier))) return barrier_await(barrier, true);
        outcome = barrier_pause(barrier, &polling);
    }
    return outcome;
}

static Outcome run_pipeline(TwoLevel *self, const Plan *plan) {
    Barrier *barrier = &self->local->barrier;
    const Kind kind = plan->call.kind;
    const Route route = {self->blocks, plan->reduction.partial, kind != REDUCE_SCATTER && kind != BROADCAST,
                         self->host_of[plan->call.root]};
    const bool reduces = plan->reduction.partial && barrier->size > 1;
    const long chunks = plan->chunks, lag = (chunks < IN_FLIGHT ? chunks : IN_FLIGHT) - 1;
    Transfer transfers[IN_FLIGHT] = {0};
    for (long step = 0;; step++) {
        const long ready = step - 1 - reduces, due = ready - lag, done = due - 1;
        if (is_leader(self) && ready >= 0 && ready < chunks) {
            const int lane = (int)(ready % IN_FLIGHT);
            transfers[lane] = transfer_of(&self->network, lane, chunk_buffer(self, ready),
                                          host_buffer(self, CHUNK_BUFFERS + lane));
            transfer_advance(&self->network, &route, &transfers[lane]);
        }
        if (step < chunks) write_chunk(self, plan, step);
        if (reduces && !is_leader(self) && step > 0 && step <= chunks) reduce_cell(self, plan, step - 1);
        if (done >= 0) store_chunk(self, plan, chunk_buffer(self, done), done);
        if (done == chunks - 1) return DONE;
        Outcome outcome;
        if (atomic_load(&barrier->header->aborted_by)) {
            outcome = ABORTED;
        } else if (is_leader(self)) {
            outcome = end_leaders_step(self, &route, transfers, due >= 0 ? &transfers[due % IN_FLIGHT] : NULL);
        } else {
            barrier_arrive(barrier);
            outcome = barrier_await(barrier, false);
        }
        if (outcome == DONE) continue;
        for (int lane = 0; lane < IN_FLIGHT; lane++) round_abandon(&self->network, &transfers[lane].round);
        return outcome;
    }
}

Outcome two_level_run(TwoLevel *self, Call call, const char *send, char *recv, const size_t *bounds) {
    const bool reduces = call.kind == ALL_REDUCE || call.kind == REDUCE || call.kind == REDUCE_SCATTER;
    if (bounds) {
        call.bytes = bounds[self->size];
        call.division = digest_of(bounds, self->size);
    }
    if (!call.bytes || !(reduces || call.kind == ALL_GATHER || call.kind == BROADCAST))
        return agree_with_all(self, call, NULL);
    Plan plan = {call, send, recv, bounds, reduces ? REDUCTIONS[call.reduction] : (Reduction){0}, .scale = 1};
    if (plan.reduction.widen) plan.scale = 2;
    cut_into_chunks(self, &plan);
    if (fits_in_vote(self, &plan)) return agree_with_all(self, call, &plan);
    self->local->barrier.in_long_call = plan.chunks > IN_FLIGHT;
    Outcome outcome = agree_with_all(self, call, NULL);
    if (outcome == DONE) outcome = run_pipeline(self, &plan);
    self->local->barrier.in_long_call = false;
    return outcome;
}

/* The hosts stand in a circle, and in each round all send the same distance along it. So any number of them
 * takes log2(hosts) rounds, rounded up, and a reduction sends no more bytes than a ring would.
 *
 * Each block is combined in an order that depends only on the number of hosts, and finished by one of them.
 */
#include "network.h"

#include "steps.h"

typedef int IntPost(void *, int, int, int, int, int, void *);
typedef int PointerPost(void *, int, void *, int, int, void *, void *);
typedef int Test(void *, int *, void *);
typedef int Cancel(void *);

/* The host that is `distance` further along, which may be negative. */
static int along(const Network *self, int distance) {
    return (self->host + distance + self->hosts) % self->hosts;
}

static void post(Network *self, Round *round, void (*function)(void), void *data, size_t bytes, int host) {
    if (!bytes || self->error) return;
    const Mpi *mpi = &self->mpi;
    const int count = (int)bytes, peer = self->leaders[host], tag = round->tag;
    round->is_receive[round->posted] = function == mpi->irecv;
    void *request = &round->requests[round->posted++];
    self->requests++;
    if (mpi->has_int_handles)
        self->error = ((IntPost *)function)(data, count, (int)mpi->byte, peer, tag, (int)mpi->comm, request);
    else
        self->error =
            ((PointerPost *)function)(data, count, (void *)mpi->byte, peer, tag, (void *)mpi->comm, request);
}

static bool test(Network *self, void *request) {
    uint64_t status[16]; /* more than any library's */
    int done = 0, error = ((Test *)self->mpi.test)(request, &done, status);
    self->error = self->error ? self->error : error;
    self->requests -= done != 0;
    return done;
}

/* If it has, it is ready for the next round's messages. */
static bool has_ended(Network *self, Round *round) {
    for (; round->ended < round->posted; round->ended++)
        if (self->error || !test(self, &round->requests[round->ended])) return false;
    round->posted = round->ended = 0;
    return !self->error;
}

void round_abandon(Network *self, Round *round) {
    for (int i = round->ended; i < round->posted && !self->error; i++) {
        if (round->is_receive[i]) ((Cancel *)self->mpi.cancel)(&round->requests[i]);
        test(self, &round->requests[i]);
    }
}

/* Consecutive blocks. Where they pass the last host's, they are two stretches of memory. */
typedef struct {
    size_t start[2], bytes[2];
} Arc;

static Arc arc_of(const Network *self, const size_t *blocks, int first, int count) {
    const int wrapped = first + count > self->hosts ? first + count - self->hosts : 0;
    return (Arc){{blocks[first], 0}, {blocks[first + count - wrapped] - blocks[first], blocks[wrapped]}};
}

static void post_arc(Network *self, Round *round, void (*function)(void), char *chunk, Arc arc, int host) {
    for (int i = 0; i < 2; i++) post(self, round, function, chunk + arc.start[i], arc.bytes[i], host);
}

/* A host holds partial results for this many blocks, from its own on, after some rounds of reduction. */
static int held_after(const Network *self, int rounds) { return ((self->hosts - 1) >> rounds) + 1; }

static int rounds_to_one(const Network *self) {
    int rounds = 0;
    while (held_after(self, rounds) > 1) rounds++;
    return rounds;
}

/* In a round of reduction a host gives up the far half of what it holds, and gets more for the near half. */
typedef struct {
    Arc near, far;
    int behind, ahead; /* the hosts for which those are the other half */
} Halves;

static Halves halves_of(const Network *self, const Route *route, int round) {
    const int kept = held_after(self, round + 1), count = held_after(self, round) - kept;
    return (Halves){arc_of(self, route->blocks, self->host, count),
                    arc_of(self, route->blocks, along(self, kept), count), along(self, -kept),
                    along(self, kept)};
}

/* Ends the last round, and says whether there is another. Gathering is reducing in reverse. */
static bool begin_circle_round(Network *self, const Route *route, Transfer *transfer) {
    const int number = transfer->rounds_begun++, reducing = route->combine ? rounds_to_one(self) : 0;
    const int rounds = reducing + (route->gathers ? rounds_to_one(self) : 0);
    Round *round = &transfer->round;
    char *chunk = transfer->chunk;
    if (number > 0 && number <= reducing) {
        Arc near = halves_of(self, route, number - 1).near;
        for (int i = 0; i < 2; i++) {
            const void *sources[] = {chunk + near.start[i], transfer->scratch + near.start[i]};
            route->combine(chunk + near.start[i], sources, 2, near.bytes[i]);
        }
    }
    if (number < reducing) {
        Halves halves = halves_of(self, route, number);
        post_arc(self, round, self->mpi.irecv, transfer->scratch, halves.near, halves.behind);
        post_arc(self, round, self->mpi.isend, chunk, halves.far, halves.ahead);
    } else if (number < rounds) {
        Halves halves = halves_of(self, route, rounds - 1 - number);
        post_arc(self, round, self->mpi.irecv, chunk, halves.far, halves.ahead);
        post_arc(self, round, self->mpi.isend, chunk, halves.near, halves.behind);
    }
    return number < rounds;
}

/* Two hosts send no more by swapping whole chunks, which saves a round. Both combine in the hosts' order. */
static bool begin_pair_round(Network *self, const Route *route, Transfer *transfer) {
    const size_t bytes = route->blocks[2];
    if (transfer->rounds_begun++ == 0) {
        post(self, &transfer->round, self->mpi.irecv, transfer->scratch, bytes, 1 - self->host);
        post(self, &transfer->round, self->mpi.isend, transfer->chunk, bytes, 1 - self->host);
        return true;
    }
    const void *sources[2];
    sources[self->host] = transfer->chunk;
    sources[1 - self->host] = transfer->scratch;
    route->combine(transfer->chunk, sources, 2, bytes);
    return false;
}

/* A broadcast goes from the root to the next host, and from there down a binary tree. */
static bool begin_tree_round(Network *self, const Route *route, Transfer *transfer) {
    const int number = transfer->rounds_begun++, place = along(self, -route->root);
    const size_t bytes = route->blocks[self->hosts];
    if (number == 0 && place > 0)
        post(self, &transfer->round, self->mpi.irecv, transfer->chunk, bytes, along(self, place / 2 - place));
    for (int child = 2 * place; number == 1 && child < 2 * place + 2; child++)
        if (child > 0 && child < self->hosts)
            post(self, &transfer->round, self->mpi.isend, transfer->chunk, bytes, along(self, child - place));
    return number < 2;
}

static bool begin_round(Network *self, const Route *route, Transfer *transfer) {
    if (!route->combine && !route->gathers) return begin_tree_round(self, route, transfer);
    if (route->combine && route->gathers && self->hosts == 2) return begin_pair_round(self, route, transfer);
    return begin_circle_round(self, route, transfer);
}

Transfer transfer_of(const Network *self, int lane, char *chunk, char *scratch) {
    return (Transfer){{.tag = self->first_tag + lane}, .under_way = true, .chunk = chunk, .scratch = scratch};
}

bool transfer_advance(Network *self, const Route *route, Transfer *transfer) {
    bool advanced = false;
    for (; transfer->under_way && has_ended(self, &transfer->round); advanced = true)
        transfer->under_way = begin_round(self, route, transfer);
    return advanced;
}

static Outcome await_round(Network *self, Barrier *barrier, Round *round) {
    Outcome outcome = DONE;
    for (Polling polling = {0}; outcome == DONE && !has_ended(self, round);)
        outcome = self->error ? FAILED : barrier_pause(barrier, &polling);
    if (outcome != DONE) round_abandon(self, round);
    return outcome;
}

static size_t bytes_of(const Network *self, const size_t *blocks, int first, int count) {
    Arc arc = blocks ? arc_of(self, blocks, first, count) : (Arc){{0}, {0}};
    return arc.bytes[0] + arc.bytes[1];
}

/* The messages are the same for every call but for their lengths, so hosts that disagree stay in step. */
Outcome vote(Network *self, Barrier *barrier, Ballot *own, Ballot *inbox, size_t room, const size_t *blocks) {
    Round round = {.tag = self->first_tag + IN_FLIGHT};
    own->epoch = self->epoch;
    for (int held = 1; held < self->hosts; held *= 2) {
        const int count = held < self->hosts - held ? held : self->hosts - held, sender = along(self, held);
        const size_t length = sizeof(Ballot) + bytes_of(self, blocks, self->host, count);
        post(self, &round, self->mpi.irecv, inbox, room, sender);
        post(self, &round, self->mpi.isend, own, length, along(self, -held));
        Outcome outcome;
        while ((outcome = await_round(self, barrier, &round)) == DONE && inbox->epoch != self->epoch)
            post(self, &round, self->mpi.irecv, inbox, room, sender);
        if (outcome != DONE) return outcome;
        own->disagreed |= inbox->disagreed || memcmp(&inbox->call, &own->call, sizeof(Call));
        copy((char *)(own + 1) + bytes_of(self, blocks, self->host, held), (char *)(inbox + 1),
             bytes_of(self, blocks, sender, count));
    }
    return DONE;
}

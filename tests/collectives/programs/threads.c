/* The collectives on threads, for ThreadSanitizer. It judges by C11's rules, not by what this
 * processor happens to order, so a clean run holds for Arm too. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "two_level.h"

enum { MOST_RANKS = 10, BUFFER = 1024, MOST = 2700 };
static int ranks, rounds;
static const int *host_of;
static void *segments[MOST_RANKS];

static void add(void *out, const void *const *sources, int n, size_t bytes) {
    for (size_t i = 0; i < bytes / sizeof(int); i++) {
        int total = 0;
        for (int j = 0; j < n; j++) total += ((const int *)sources[j])[i];
        ((int *)out)[i] = total;
    }
}
const Reduction REDUCTIONS[] = {{"int32", "sum", add, add}};

static WaitAction keep_sleeping(void *context, bool long_wait) { return KEEP_SLEEPING; }

/* In MPI's place, for more hosts than a job could have here. A message moves only once both ends are posted. */
typedef struct Request {
    void *data;
    int bytes, sender, receiver, tag;
    bool is_send, done;
    struct Request *next;
} Request;
static Request *unmatched;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int post(Request posted, Request **handle) {
    Request *own = *handle = memcpy(malloc(sizeof posted), &posted, sizeof posted), **at = &unmatched;
    pthread_mutex_lock(&lock);
    while (*at && ((*at)->is_send == own->is_send || (*at)->sender != own->sender ||
                   (*at)->receiver != own->receiver || (*at)->tag != own->tag))
        at = &(*at)->next;
    if (*at) {
        Request *send = own->is_send ? own : *at, *receive = own->is_send ? *at : own;
        assert(send->bytes <= receive->bytes);
        memcpy(receive->data, send->data, send->bytes);
        send->done = receive->done = true;
    }
    *at = *at ? (*at)->next : own;
    return pthread_mutex_unlock(&lock);
}

static int isend(void *data, int bytes, int type, int peer, int tag, int rank, void *handle) {
    return post((Request){data, bytes, rank, peer, tag, true}, handle);
}

static int irecv(void *data, int bytes, int type, int peer, int tag, int rank, void *handle) {
    return post((Request){data, bytes, peer, rank, tag, false}, handle);
}

static int test(void *handle, int *done, void *status) {
    pthread_mutex_lock(&lock);
    if ((*done = (*(Request **)handle)->done)) free(*(Request **)handle);
    return pthread_mutex_unlock(&lock);
}

#define RUN(one_level, send, recv, bounds, ...) \
    (hosts ? two_level_run(hosts, (Call){__VA_ARGS__}, (char *)send, (char *)recv, bounds) : one_level)

static void *play(void *argument) {
    int rank = (int)(size_t)argument, x[MOST], y[MOST];
    Group group = {.barrier = {.group_rank = rank, .oversubscribed = rank % 2, .on_wakeup = keep_sleeping},
                   .cores = ranks};
    for (int other = 0; other < ranks; other++) {
        group.barrier.size += host_of[other] == host_of[rank];
        group.barrier.rank += host_of[other] == host_of[rank] && other < rank;
    }
    group_attach(&group, segments[host_of[rank]], BUFFER);
    Mpi mpi = {(void (*)(void))isend, (void (*)(void))irecv, (void (*)(void))test, NULL, rank, 0, true};
    TwoLevel *hosts = group.barrier.size < ranks ? two_level_new(&group, (Network){mpi}, host_of, ranks) : NULL;
    for (int round = 0; round < rounds; round++) {
        int count = round * round * round % (round % 2 ? MOST : 60), root = round % ranks;
        int sum_of_ranks = ranks * (ranks - 1) / 2;
        size_t bounds[MOST_RANKS + 1], bytes = count * sizeof(int);
        for (int i = 0; i <= ranks; i++) bounds[i] = count * i * i / ranks / ranks * sizeof(int);
        int first = bounds[rank] / sizeof(int), own = bounds[rank + 1] / sizeof(int) - first;
        for (int i = 0; i < count; i++) x[i] = round + i + rank;
        if (round % 20 == rank) usleep(2000); /* so that the others sleep */

        assert(DONE == RUN(all_reduce(&group, (char *)x, (char *)y, bytes, 0), x, y, NULL, ALL_REDUCE,
                           .bytes = bytes));
        for (int i = 0; i < count; i++) assert(y[i] == ranks * (round + i) + sum_of_ranks);
        assert(DONE == RUN(broadcast(&group, (char *)x, (char *)y, bytes, root), x, y, NULL, BROADCAST,
                           .root = root, .bytes = bytes));
        for (int i = 0; i < count; i++) assert(y[i] == round + i + root);

        /* Each sends one array's parts to its own host's ranks, in their order. */
        Span sends[MOST_RANKS], recvs[MOST_RANKS];
        int part = count / group.barrier.size;
        for (int peer = 0; peer < group.barrier.size; peer++) {
            sends[peer] = (Span){(char *)(x + peer * part), part * sizeof(int)};
            recvs[peer] = (Span){(char *)(y + peer * part), part * sizeof(int)};
        }
        assert(exchange(&group, sends, recvs) == DONE);
        for (int other = 0, *got = y; other < ranks; other++)
            for (int i = 0; i < part && host_of[other] == host_of[rank]; i++)
                assert(*got++ == round + group.barrier.rank * part + i + other);

        assert(DONE == RUN(reduce_scatter(&group, (char *)x, (char *)y, bounds, 0), x, y, bounds, REDUCE_SCATTER));
        for (int i = 0; i < own; i++) assert(y[i] == ranks * (round + first + i) + sum_of_ranks);
        assert(DONE == RUN(all_gather(&group, (char *)y, (char *)x, bounds), y, x, bounds, ALL_GATHER));
        for (int i = 0; i < count; i++) assert(x[i] == ranks * (round + i) + sum_of_ranks);
        uint16_t kind = rank == root ? EXCHANGE : BARRIER;
        assert(DISAGREED == RUN(agree(&group, (Call){kind}), NULL, NULL, NULL, kind));
    }
    free(hosts);
    return NULL;
}

/* `layout` has a digit for each rank's host. */
static void run(const char *layout, int count) {
    int hosts[MOST_RANKS];
    pthread_t threads[MOST_RANKS];
    size_t bytes = segment_offset(MOST_RANKS, BUFFER) + HOST_BUFFERS * BUFFER;
    ranks = strlen(layout), rounds = count, host_of = hosts;
    for (int rank = 0; rank < ranks; rank++) {
        hosts[rank] = layout[rank] - '0';
        segments[rank] = memset(aligned_alloc(LINE, bytes), 0, bytes);
    }
    for (int rank = 0; rank < ranks; rank++) pthread_create(&threads[rank], NULL, play, (void *)(size_t)rank);
    for (int rank = 0; rank < ranks; rank++) pthread_join(threads[rank], NULL);
    assert(!unmatched);
}

int main(void) {
    run("00", 100);
    run("000", 300);
    run("0000", 100);
    const char *layouts[] = {"01", "010100", "0121", "01230", "0123401", "012345", "0123456", "0123456781"};
    for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++) run(layouts[i], 30);
    puts("all agreed");
}

/* collectives.c on threads, for ThreadSanitizer. It judges by C11's rules, not by what this
 * processor happens to order, so a clean run holds for Arm too. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "collectives.h"

enum { RANKS = 3, BUFFER = 1024, MOST = 700, ROUNDS = 400 };
static void *segment;

static void add(void *out, const void *const *sources, int n, size_t bytes) {
    for (size_t i = 0; i < bytes / sizeof(int); i++) {
        int total = 0;
        for (int j = 0; j < n; j++) total += ((const int *)sources[j])[i];
        ((int *)out)[i] = total;
    }
}
const Reduction REDUCTIONS[] = {{"int32", "sum", add}};

static WaitAction keep_sleeping(void *context, bool long_wait) { return KEEP_SLEEPING; }

static void *play(void *argument) {
    int rank = (int)(size_t)argument, x[MOST], y[MOST];
    Group group = {
        .barrier = {.rank = rank, .size = RANKS, .oversubscribed = rank % 2, .on_wakeup = keep_sleeping}};
    group_attach(&group, segment, BUFFER);
    for (int round = 0; round < ROUNDS; round++) {
        int count = round * round % MOST, root = round % RANKS;
        size_t bounds[RANKS + 1];
        for (int i = 0; i <= RANKS; i++) bounds[i] = count * i / RANKS * sizeof(int);
        int first = bounds[rank] / sizeof(int), own = bounds[rank + 1] / sizeof(int) - first;
        for (int i = 0; i < count; i++) x[i] = round + i + rank;
        if (round % 50 == rank) usleep(2000); /* so that the others sleep */

        assert(all_reduce(&group, (char *)x, (char *)y, bounds[RANKS], 0) == DONE);
        for (int i = 0; i < count; i++) assert(y[i] == RANKS * (round + i + 1));
        assert(broadcast(&group, (char *)x, (char *)y, bounds[RANKS], root) == DONE);
        for (int i = 0; i < count; i++) assert(y[i] == round + i + root);
        assert(reduce_scatter(&group, (char *)x, (char *)y, bounds, 0) == DONE);
        for (int i = 0; i < own; i++) assert(y[i] == RANKS * (round + first + i + 1));
        assert(all_gather(&group, (char *)y, (char *)x, bounds) == DONE);
        for (int i = 0; i < count; i++) assert(x[i] == RANKS * (round + i + 1));
        assert(agree(&group, (Call){.kind = rank == root ? EXCHANGE : BARRIER}) == DISAGREED);
    }
    return NULL;
}

int main(void) {
    segment = memset(aligned_alloc(LINE, segment_offset(RANKS, BUFFER)), 0, segment_offset(RANKS, BUFFER));
    pthread_t threads[RANKS];
    for (size_t rank = 0; rank < RANKS; rank++) pthread_create(&threads[rank], NULL, play, (void *)rank);
    for (size_t rank = 0; rank < RANKS; rank++) pthread_join(threads[rank], NULL);
    puts("all agreed");
}

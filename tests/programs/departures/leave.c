/* Rank 1 leaves with status 0. argv: how it leaves, and what the others then do. */
#include <mpi.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LONG 7 /* seconds, for a wrong verdict to have come */

int main(int argc, char **argv) {
    const char *how = argv[1], *then = argv[2];
    int rank = atoi(getenv("RANK")), more = 1;
    MPI_Comm rest;
    if (rank == 1 && !strcmp(how, "before")) return 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_split(MPI_COMM_WORLD, rank == 1, rank, &rest);
    if (rank == 1) return strcmp(how, "return") ? MPI_Finalize() : 0;

    if (!strcmp(then, "barrier")) MPI_Barrier(MPI_COMM_WORLD);
    if (!strcmp(then, "share")) {
        /* Nearly always inside MPI, and always in the same function. */
        for (double end = MPI_Wtime() + LONG; more;) {
            more = MPI_Wtime() < end;
            MPI_Allreduce(MPI_IN_PLACE, &more, 1, MPI_INT, MPI_MIN, rest);
        }
        if (rank == 0) sleep(LONG);
        MPI_Barrier(rest);
    }
    return MPI_Finalize();
}

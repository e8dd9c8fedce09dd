/* Rank 0 fails. Rank 1 is busy saving after TERM, rank 2 waits in a barrier and rank 3 in MPI_Finalize. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static volatile sig_atomic_t told;

static void on_term(int signum) { told = signum; }

int main(int argc, char **argv) {
    int rank;
    signal(SIGTERM, on_term);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) _exit(3);
    if (rank == 1) {
        while (!told) usleep(10000);
        for (time_t end = time(NULL) + 6; time(NULL) < end;) continue;
        puts("saved");
        return 0;
    }
    if (rank == 2) MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}

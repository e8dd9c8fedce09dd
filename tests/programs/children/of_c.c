/* Counts the ranks. With an argument, it first runs that MPI program as a child, twice. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int one = 1, sum;
    MPI_Init(&argc, &argv);
    if (argc > 1) {
        int failed = system(argv[1]) != 0;
        unsetenv("PMI_FD");
        printf("child failed %d, without PMI_FD %d\n", failed, system(argv[1]) != 0);
    }
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("sum %d\n", sum);
    return MPI_Finalize();
}

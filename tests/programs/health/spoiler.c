/* Between mpi4py and the real MPI: spoils one sum on rank 1. */
#include <stdlib.h>
#include <string.h>
#include <dlfcn.h>
int MPI_Allreduce_c(void *send, float *recv, long count, int type, int op, int comm) {
    void *mpi = dlopen("libmpi.so.12", RTLD_LAZY);
    int (*real)(void *, float *, long, int, int, int) = dlsym(mpi, "PMPI_Allreduce_c");
    int code = real(send, recv, count, type, op, comm);
    if (count > 1000 && !strcmp(getenv("RANK"), "1")) recv[1000] += 1;
    return code;
}

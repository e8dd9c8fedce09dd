/* Between mpi4py and the real MPI: spoils one sum on rank 1. */
#include <stdlib.h>
#include <string.h>
#include <dlfcn.h>
int MPI_Iallreduce_c(void *send, float *recv, long count, int type, int op, int comm, int *request) {
    void *mpi = dlopen("libmpi.so.12", RTLD_LAZY);
    int (*start)(void *, float *, long, int, int, int, int *) = dlsym(mpi, "PMPI_Iallreduce_c");
    int (*wait)(int *, void *) = dlsym(mpi, "PMPI_Wait");
    int code = start(send, recv, count, type, op, comm, request), status[8];
    if (count > 1000 && !strcmp(getenv("RANK"), "1")) {
        code = wait(request, status);
        recv[1000] += 1;
    }
    return code;
}

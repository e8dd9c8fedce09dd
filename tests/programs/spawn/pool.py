import os
import sys

from mpi4py.futures import MPIPoolExecutor

if __name__ == "__main__":
    with MPIPoolExecutor() as pool:
        print(pool.num_workers, list(pool.map(abs, [-1, -2])))
        if sys.argv[1:]:
            pool.submit(os.abort).result()

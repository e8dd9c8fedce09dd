import numpy as np

import dlaunch

# isort: split
from fail_twice import fail_twice

comm = dlaunch.init()
assert comm.store.add(f"visits of {comm.rank}") == 1, "a key of an earlier attempt"
fail_twice(lambda: comm.all_reduce(np.ones(1, int))[0])
comm.close()

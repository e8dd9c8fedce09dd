"""One rank of each attempt keeps from the gateway. argv has a RANK:WAY for each attempt."""

import os
import sys
from importlib import import_module

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
rank, way = sys.argv[1 + attempt].split(":")
if rank == os.environ["RANK"] and way == "version":
    version = sys.modules["torch.version"] = type(sys)("torch.version")
    folder = import_module("importlib.util").find_spec("torch").submodule_search_locations[0]
    with open(os.path.join(folder, "version.py")) as file:
        exec(file.read(), vars(version))
    version.__version__ = "2.99.0"

torch = import_module("torch")
dist = import_module("torch.distributed")
if rank == os.environ["RANK"] and way == "alias":
    os.environ["MASTER_ADDR"] = "127.0.0.2"
dist.init_process_group("gloo")
store = dist.distributed_c10d._get_default_store()._underlying_non_prefix_store
print(f"attempt {attempt}: at MASTER_PORT {store.port == int(os.environ['MASTER_PORT'])}")
dist.barrier()
dist.destroy_process_group()
sys.exit(attempt + 2 < len(sys.argv))

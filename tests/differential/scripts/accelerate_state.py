"""Shows what the launcher has told Accelerate."""

import json
import os
import sys

STARTS = ("ACCELERATE_", "FSDP_", "PARALLELISM_", "KMP_BLOCK", "KMP_AFFINITY", "OMP_NUM", "PYTHONPATH")
PLACE = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")

shown = {name: value for name, value in os.environ.items() if name.startswith(STARTS)}
shown["arguments"] = sys.argv[1:]
shown |= {name: os.environ[name] for name in (*PLACE, "MASTER_PORT", "CUDA_VISIBLE_DEVICES")}
# On the CPU dlaunch sets it, or the ranks would train alone.
shown["ACCELERATE_USE_CPU"] = None
sys.stdout.write(f"result: {json.dumps(shown, sort_keys=True)}\n")

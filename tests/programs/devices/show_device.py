import json
import os

from dlaunch import device

names = ("RANK", "FLAGS_selected_gpus", "FLAGS_selected_xpus", "PADDLE_DISTRI_BACKEND")
print(json.dumps([*map(os.environ.get, names), device.current(), device.count()]))

"""The suite on pretend device memory: on_stand_in.py FOLDER DEVICE_KIND BACKEND [FRAMEWORK]"""

import sys

import on_device
import pretend
import suite
from harness import run_checks

import dlaunch

folder, device_kind, backend, *framework = sys.argv[1:]
kind = pretend.install(device_kind, backend)
if framework:
    kind = pretend.disguise(*framework)
comm = dlaunch.init()
assert (comm.device, comm.backend) == (f"{device_kind}:{comm.local_rank}", backend)
for program in (suite, on_device):
    run_checks(vars(program), comm, folder, program.__name__, kind)

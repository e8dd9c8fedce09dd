"""All ranks but argv[1] call init()."""

import os
import sys

import dlaunch

if os.environ["RANK"] != sys.argv[1]:
    try:
        dlaunch.init(timeout=0.3)
    except TimeoutError as error:
        print(error.missing, error)

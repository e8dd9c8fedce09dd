"""It does what torch._dynamo does on import."""

import logging
import os
import warnings

PID = os.getpid()
MODE = os.environ.get("LATE_MODE", "plain")
os.environ["LATE_CACHE"] = "set on import"
warnings.filterwarnings("once", "late")
log = logging.getLogger(__name__)

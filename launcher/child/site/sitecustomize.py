"""On PYTHONPATH when the ranks are programs, since no runner starts the Python that they run.

It takes itself off `sys.path`, and runs the `sitecustomize` that it hid. Any version of Python may read it.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
# Had the variable been left empty, `PYTHONPATH=$PYTHONPATH:src` would have added the working folder too.
_instead = [os.getcwd()] if _FOLDER + os.sep in _given and len(_given) > 1 else []
sys.path[:] = [kept for entry in sys.path for kept in (_instead if entry == _FOLDER else [entry])]

if sys.version_info >= (3, 8):  # noqa: UP036 (the oldest that torch 2.4 runs on)
    _package = sys.modules["_dlaunch_site"] = type(sys)("_dlaunch_site")
    _package.__path__ = [os.path.dirname(_FOLDER)]
    __import__("_dlaunch_site.hooks.torch_rendezvous", fromlist=["*"]).install_on_import()
    __import__("_dlaunch_site.hooks.role_port", fromlist=["*"]).share_on_import()
    __import__("_dlaunch_site.hooks.paddle_gloo", fromlist=["*"]).choose_interface_on_import()
    if sys.version_info >= (3, 10):  # noqa: UP036
        __import__("_dlaunch_site.steps.site_steps", fromlist=["*"]).count_on_import()
        __import__("_dlaunch_site.debugger", fromlist=["*"]).install_on_import()

# Where there is no other, Python takes the ImportError as it would without us.
_this = sys.modules.pop("sitecustomize")
__import__("sitecustomize")

"""In a rank: load the call, make it, and leave the result or the exception for the caller."""

from __future__ import annotations

import linecache
import os
import pickle
import sys
from pathlib import Path

from dlaunch.launcher.api import replies
from dlaunch.launcher.api.folder import CallFolder
from dlaunch.store.errors import DlaunchError


def run_call(request: str) -> None:
    folder, rank = CallFolder(Path(request).parent), int(os.environ["RANK"])
    classes: list[type] = []
    try:
        try:
            with folder.call.open("rb") as file:
                unpickler = pickle.Unpickler(file)
                fn, args, kwargs = unpickler.load()
                classes, sources = unpickler.load()
        except Exception as error:
            raise DlaunchError(f"rank {rank} cannot load the function or its arguments: {error!r}") from error
        del unpickler  # its memo would keep all that it loaded alive
        linecache.cache.update({name: (0, None, lines, name) for name, lines in sources.items() if lines})
        # Plain pickle, as in torch.save() or all_gather_object(), looks a notebook's classes up there.
        in_main = {kind.__qualname__: kind for kind in classes if kind.__module__ == "__main__"}
        vars(sys.modules["__main__"]).update(in_main)
        _write_result(fn(*args, **kwargs), folder, rank, classes)
    except SystemExit:
        raise
    except BaseException as error:
        own_frame = error.__traceback__
        packed = replies.PackedError.of(error.with_traceback(own_frame and own_frame.tb_next), classes)
        folder.error(rank).write_bytes(pickle.dumps(packed))
        sys.excepthook = lambda *_: None  # the caller shows the cause, and victims would only bury it
        raise


def _write_result(result: object, folder: CallFolder, rank: int, classes: list[type]) -> None:
    try:
        with folder.result(rank).open("wb") as file:
            replies.dump(result, file, classes)
    except OSError as error:
        raise DlaunchError(
            f"rank {rank} cannot write its result in {folder.path}: {error}; set TMPDIR to a roomier folder"
        ) from None
    except Exception as error:
        raise DlaunchError(
            f"the result of rank {rank}, a {type(result).__name__}, cannot be pickled: {error}; "
            "return plain data, arrays or tensors"
        ) from None

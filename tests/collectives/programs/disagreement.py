"""Checks for three ranks under --check-collectives, in which the last rank goes its own way."""

import sys

import numpy as np

import dlaunch


def error_of(comm, usual, odd):
    """The message, which must be the same on every rank and leave the communicator working."""
    message = None
    try:
        (odd if comm.rank == comm.size - 1 else usual)()
    except dlaunch.DlaunchError as error:
        message = str(error)
    assert message and comm.all_gather_object(message) == [message] * comm.size, message
    return message


def shows(comm, usual, odd, usual_words, odd_words):
    _, first, second = error_of(comm, usual, odd).splitlines()
    assert first.startswith("  ranks 0-1 at ") and usual_words in first, first
    assert second.startswith("  rank 2 at ") and odd_words in second, second


def zeros(kind, *shape, dtype="float32"):
    return kind.make(np.zeros(shape), dtype)


def check_any_two_different_collectives_are_told_apart(comm, kind):
    x = zeros(kind, 3)
    names = "all_reduce reduce reduce_scatter all_gather gather broadcast scatter"
    calls = dict.fromkeys(names.split(), (x,)) | {"all_to_all": ([x] * 3,), "barrier": (), "split": (0,)}
    calls |= {"broadcast_object": (1,), "all_gather_object": (1,)}

    def call(name):
        return lambda: getattr(comm, name)(*calls[name])

    for usual in calls:
        for odd in sorted(calls.keys() - {usual}):
            shows(comm, call(usual), call(odd), f": {usual}(", f": {odd}(")


def check_each_term_that_must_agree_is_compared(comm, kind):
    x, wide, whole = zeros(kind, 2, 3), zeros(kind, 2, 4), zeros(kind, 2, 3, dtype="int32")

    def differs(name, change, usual_words, odd_words):
        call = getattr(comm, name)
        shows(comm, lambda: call(x), lambda: call(**{"x": x, **change}), usual_words, odd_words)

    for name in ("all_reduce", "reduce", "reduce_scatter"):
        differs(name, {"x": zeros(kind, 3, 2)}, "(2, 3)", "(3, 2)")
        differs(name, {"x": whole}, "float32", "int32")
        differs(name, {"op": "max"}, "op='sum'", "op='max'")
    for name in ("all_gather", "gather"):
        differs(name, {"x": wide}, "(*, 3)", "(*, 4)")
        differs(name, {"x": whole}, "float32", "int32")
    for name in ("all_gather", "gather", "reduce_scatter"):
        differs(name, {"axis": -1}, "axis=0", "axis=1")
    for name in ("reduce", "gather", "broadcast", "scatter"):
        differs(name, {"root": 2}, "root=0", "root=2")
    differs("all_reduce", {"async_op": True}, "op='sum')", "async_op=True")
    shows(comm, lambda: comm.broadcast_object(1), lambda: comm.broadcast_object(1, 1), "root=0", "root=1")


def check_the_same_call_in_other_words_agrees(comm, kind):
    x = zeros(kind, 3, 3)
    if comm.rank:
        piece = comm.reduce_scatter(np.zeros((3, 3), "float32"), np.str_("sum"), np.int64(-1))
    else:
        piece = comm.reduce_scatter(axis=1, x=x)
    assert tuple(piece.shape) == (3, 1)


def check_one_ranks_refused_arguments_raise_on_all(comm, kind):
    x = zeros(kind, 3)
    for words, odd in {
        "not list": lambda: comm.reduce([1.0]),
        "op must be one of": lambda: comm.reduce(x, "mean"),
        "root must be a rank": lambda: comm.reduce(x, root=3),
        "unexpected keyword": lambda: comm.reduce(x, dst=0),
    }.items():
        shows(comm, lambda: comm.reduce(x), odd, "reduce(float32", words)


def check_the_error_names_each_callers_line_and_its_rank_in_the_job(comm, kind):
    backwards = comm.group([2, 1, 0])
    line = sys._getframe().f_lineno
    message = error_of(
        backwards,
        lambda: backwards.barrier(),
        lambda: backwards.split(0),
    )
    _, first, second = message.splitlines()
    assert first.startswith("  ranks 0-1 (the job's ranks 1-2) at ")
    assert first.endswith(f"disagreement.py:{line + 3}: barrier()")
    assert second.startswith("  rank 2 (the job's rank 0) at ")
    assert second.endswith(f"disagreement.py:{line + 4}: split()")


def check_mpi_style_calls_are_compared(comm, kind):
    wrapped, x, y = dlaunch.MPICommunicator(comm), zeros(kind, 3), zeros(kind, 4)
    for words, odd in {
        "(4,)": lambda: wrapped.Allreduce(y, y),
        "must have 3 elements": lambda: wrapped.Allreduce(x, y),
        "op must be": lambda: wrapped.Allreduce(x, x, op=None),
        "barrier()": wrapped.Barrier,
    }.items():
        shows(comm, lambda: wrapped.Allreduce(x, x), odd, "disagreement.py", words)

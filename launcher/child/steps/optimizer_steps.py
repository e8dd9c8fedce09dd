"""Counts steps from the calls of torch's and Paddle's optimizers.

Nothing is put on an optimizer, so it pickles as before. A step of the script may call several optimizers,
or one that calls others. The next is counted at the first call that repeats one of this step's.
"""

from __future__ import annotations

import functools
import sys
from _thread import get_ident
from _weakref import ref

from ..after_import import after_import
from ..uncompiled import never_compiled
from . import resume_evidence
from .graph_replays import GraphReplays
from .step_counter import counter
from .step_page import FINISHED, HAS_DRIFTED, SAVES, UNKNOWN, WEIGHTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    _Key = tuple[
        int, int
    ]  # an optimizer, and its first parameter: DeepSpeed calls one for each group in turn

_SOURCE = "optimizer"
_MOST_CALLS = 100_000  # in a step; there may be an optimizer for each parameter
_WRAPPED = ("optim", "optimizer", "_optimizer", "base_optimizer", "_inner_opt")


class Rounds:
    """Tells which calls begin a new step."""

    def __init__(self) -> None:
        self._called: dict[_Key, ref[Any]] = {}
        self._by_parameter: dict[int, ref[Any]] = {}
        self._first: _Key | None = None  # of all calls
        self._before: set[_Key] | None = None  # the calls of the step before
        self._last: _Key | None = None
        self._only: _Key | None = None  # the one call of this step and of the step before
        self.has_drifted = False  # the first optimizer has missed a step

    def new_steps(self, optimizer: Any, parameter: int) -> int:
        key, called = (id(optimizer), parameter), self._called
        if key == self._only:  # as in most scripts; the rest would change nothing
            return 1
        other = self._by_parameter.get(parameter)
        is_new = not called or key in called or (other and other() is None) or len(called) >= _MOST_CALLS
        steps = int(bool(is_new))
        if is_new:
            if called:
                # One that has only just appeared, and goes on alone, has taken over from the others.
                is_fresh = self._before is not None and key not in self._before
                steps += is_fresh and key == self._last and len(called) > 1
                self.has_drifted |= self._first not in called
                self._before = set(called)
            self._called, self._by_parameter = {}, {}
        self._first, self._last = self._first or key, key
        self._called[key] = self._by_parameter[parameter] = ref(optimizer)
        self._only = key if self._before == self._called.keys() == {key} else None
        return steps


class _OptimizerCalls:
    """Of calls inside each other, only the innermost counts."""

    def __init__(self) -> None:
        self._rounds, self._graphs = Rounds(), GraphReplays(self.count)
        self.is_entered = False
        self._weights: float | None = None
        self._digested: Callable[[], Any] = lambda: None  # the optimizer whose weights those are
        self._thread = 0  # that calls it

    def entering(self, optimizer: Any) -> None:
        self.is_entered = True
        if self._weights is None and counter.admits(_SOURCE):
            self._weights = resume_evidence.weights(optimizer)
            if self._weights:
                self._digested, self._thread = ref(optimizer), get_ident()

    def saving(self) -> None:
        """A later attempt that begins with these weights has gone on from this step."""
        if counter.source == _SOURCE and get_ident() == self._thread:
            page, weights = counter.page, resume_evidence.weights(self._digested())
            if weights and weights not in (self._weights, page[SAVES + 3]):
                page[SAVES : SAVES + 4] = *page[SAVES + 2 : SAVES + 4], page[FINISHED], weights

    def leaving(self, optimizer: Any, *, was_skipped: bool = False) -> None:
        if self.is_entered:
            self.count(optimizer, was_skipped=was_skipped)

    def count(self, optimizer: Any, *, was_skipped: bool = False) -> None:
        self.is_entered = False
        if counter.source != _SOURCE and not counter.admits(_SOURCE):
            return
        try:
            if self._graphs.captures(optimizer):
                return
            optimizer = _innermost(optimizer) if was_skipped else optimizer
            steps = self._rounds.new_steps(optimizer, id(_first_parameter(optimizer)))
            # A fused optimizer is called for a step that it then skips.
            has_drifted = was_skipped or self._rounds.has_drifted or "found_inf" in vars(optimizer)
        except Exception:  # whatever a script passes for an optimizer
            return
        if counter.source != _SOURCE:
            counter.begin(_SOURCE, UNKNOWN if was_skipped else resume_evidence.updates_before(optimizer))
            counter.page[WEIGHTS] = self._weights or 0.0
        if has_drifted:
            counter.page[HAS_DRIFTED] = True
        if steps:
            counter.finished(_SOURCE, steps)


def _first_parameter(optimizer: Any) -> Any:
    try:
        return optimizer.param_groups[0]["params"][0]
    except (AttributeError, LookupError, TypeError):  # the general way costs more than the rest of counting
        return next(resume_evidence.parameters(optimizer), None)


def _innermost(optimizer: Any) -> Any:
    """The one that a wrapper would have called."""
    inner = next(filter(None, map(vars(optimizer).get, _WRAPPED)), None)
    return _innermost(inner) if hasattr(inner, "step") else optimizer


_calls = _OptimizerCalls()


def count_on_import() -> None:
    after_import("torch.optim", _hook_torch)
    after_import("paddle.optimizer", _hook_paddle_optimizers)
    after_import("paddle.amp", _hook_paddle_scalers)
    resume_evidence.on_save(_calls.saving)


# torch


class _Compiled:
    """How compiled code says that an optimizer has run.

    `torch.compile` traces the hooks. It could not trace our counting, and would compile again whenever a
    value that a hook reads had changed. But it does repeat assignments after its graph has run. So a traced
    hook only drops the token, whose finalizer counts the call and puts a new one in its place.
    """

    optimizer: Any = None
    token: _Token | None = None


class _Token:
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and _compiled.token is None:
            optimizer, _compiled.optimizer, _compiled.token = _compiled.optimizer, None, _Token()
            if optimizer is not None:
                _calls.count(optimizer)


def _renew_token() -> bool:
    """The tracer keeps the token that it has seen. It takes this for a constant, and so really calls it."""
    _compiled.token = _Token()
    return True


_renew_token._dynamo_marked_constant = True  # type: ignore[attr-defined]
_compiled = _Compiled()


def _hook_torch() -> None:
    torch: Any = sys.modules["torch"]

    def before(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            _calls.entering(optimizer)

    def after(optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            _compiled.optimizer = optimizer
            _compiled.token = None
            _renew_token()
        elif _calls.is_entered:
            _calls.count(optimizer)

    try:
        scaled_step = torch.amp.GradScaler.step

        @functools.wraps(scaled_step)
        def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            before(optimizer, args, kwargs)
            result = scaled_step(self, optimizer, *args, **kwargs)
            if not torch.compiler.is_dynamo_compiling():
                _skipped_unless_called(optimizer)
            return result

        for function in (before, after, _skipped_unless_called, _Token.__del__):
            never_compiled(torch, function)
        never_compiled(torch, step, with_callees=False)
        optimizers = sys.modules["torch.optim.optimizer"]
        optimizers.register_optimizer_step_pre_hook(before)
        optimizers.register_optimizer_step_post_hook(after)
    except (AttributeError, KeyError):  # an old torch, or a script's stand-in for it
        return
    torch.amp.GradScaler.step, _compiled.token = step, _Token()


def _skipped_unless_called(optimizer: Any) -> None:
    """A step whose gradients overflowed is still a step of the script."""
    _calls.leaving(optimizer, was_skipped=True)


# Paddle, which has no hooks


def _hook_paddle_optimizers() -> None:
    for name in ("Optimizer", "Adam", "AdamW", "LBFGS"):
        for method in ("step", "minimize"):
            _wrap(getattr(sys.modules["paddle.optimizer"], name, object), method, lambda self, *_, **__: self)


def _hook_paddle_scalers() -> None:
    for name in ("AmpScaler", "GradScaler"):
        for method in ("step", "minimize"):
            owner = getattr(sys.modules["paddle.amp"], name, object)
            _wrap(owner, method, lambda self, optimizer=None, *_, **__: optimizer)


def _wrap(owner: type, name: str, optimizer_of: Callable[..., Any]) -> None:
    if (method := vars(owner).get(name)) is None:
        return

    @functools.wraps(method)
    def counted(*args: Any, **kwargs: Any) -> Any:
        paddle, optimizer = sys.modules["paddle"], optimizer_of(*args, **kwargs)
        if not paddle.in_dynamic_mode():  # the call only adds to a static graph
            return method(*args, **kwargs)
        _calls.entering(optimizer)
        result = method(*args, **kwargs)
        _calls.leaving(optimizer)
        return result

    setattr(owner, name, counted)

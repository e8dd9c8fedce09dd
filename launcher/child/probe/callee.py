"""What a frame of another thread is calling, when that is native code and so has no frame of its own.

The bytecode says how the callable was looked up, and that lookup is made again. None of the script's code
runs for it, so whatever a call or a property returned stays unknown.
"""

from __future__ import annotations

import dis
import functools
import sys
import types

from ..steps.collective_steps import NotedMethod

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    # ("const", value), ("local" or "global", name), ("attr", of, name), ("item", of, key), or () if unknown
    Expression = tuple[Any, ...]
    CallSite = tuple[Expression, dict[int | str, Expression]]  # the callee and the arguments

UNKNOWN: Any = object()

_NULL: Expression = ("null",)  # the spare slot beside a callable

_NO_RESULT = ("STORE_", "DELETE_", "POP_", "JUMP", "NOP", "NOT_TAKEN", "RESUME", "EXTENDED_ARG", "END_FOR")
_NO_NEXT = (
    "JUMP_FORWARD",
    "JUMP_ABSOLUTE",
    "JUMP_BACKWARD",
    "RETURN_VALUE",
    "RETURN_CONST",
    "RAISE",
    "RERAISE",
)
_CALLS = ("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX")
_CO_OPTIMIZED, _CACHE = 1, 0
_PLAIN_DESCRIPTORS = ("member_descriptor", "_tuplegetter")  # of slots and of named tuples


class Call:
    def __init__(self, name: str, function: Any, receiver: Any, arguments: dict[int | str, Any]) -> None:
        self.name = name  # the function's own if that is known, or else the attribute's
        self.function, self.receiver = function, receiver
        self.arguments = arguments  # by position or keyword


def current_call(frame: types.FrameType) -> Call | None:
    site = _call_site(frame.f_code, frame.f_lasti)
    if site is None:
        return None
    value = functools.partial(_evaluate, frame, variables(frame))
    callee, given = site
    is_attribute = callee[:1] == ("attr",)
    function, receiver = value(callee), value(callee[1]) if is_attribute else UNKNOWN
    arguments = {key: value(argument) for key, argument in given.items()}
    if function is UNKNOWN:
        return Call(callee[2], UNKNOWN, receiver, arguments) if is_attribute else None
    while type(function) is functools.partial:
        function, receiver, arguments = function.func, UNKNOWN, {}
    if type(function) is NotedMethod:
        function = function.__wrapped__
    if type(function) in (types.MethodType, types.BuiltinMethodType):
        receiver = function.__self__
    if type(function).__name__ in ("method", "classmethod", "staticmethod", "instancemethod"):
        function = function.__func__
    is_function = "function" in type(function).__name__ or "method" in type(function).__name__
    return Call(getattr(function, "__name__", "") if is_function else "", function, receiver, arguments)


def variables(frame: types.FrameType) -> dict[str, Any]:
    """Before Python 3.13 the frame keeps the copy that this makes, and so would keep dead tensors alive."""
    kept, code = frame.f_locals, frame.f_code
    found = dict(kept)
    is_copy = sys.version_info < (3, 13) and code.co_flags & _CO_OPTIMIZED
    # Not if the script holds it, or a debugger would write it back.
    if is_copy and sys.getrefcount(kept) <= 3 and frame.f_trace is None:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            kept.pop(name, None)
    return found


def attribute(owner: Any, name: str) -> Any:
    """As it is stored, without binding a method."""
    is_class = issubclass(type(owner), type)
    kinds = owner.__mro__ if is_class else type(owner).__mro__
    found = next((vars(kind)[name] for kind in kinds if name in vars(kind)), UNKNOWN)
    if is_class:
        return found
    try:
        if type(found).__name__ in _PLAIN_DESCRIPTORS:
            return object.__getattribute__(owner, name)
        if hasattr(type(found), "__set__"):
            return UNKNOWN
        return object.__getattribute__(owner, "__dict__").get(name, found)
    except AttributeError:
        return UNKNOWN if type(found).__name__ in _PLAIN_DESCRIPTORS else found


def _evaluate(frame: types.FrameType, local: dict[str, Any], expression: Expression) -> Any:
    match expression:
        case "const", value:
            return value
        case "local", name if name in local:
            return local[name]
        case "local" | "global", name:
            return frame.f_globals.get(name, frame.f_builtins.get(name, UNKNOWN))
        case "attr", owner, name:
            return attribute(_evaluate(frame, local, owner), name)
        case "item", container, key:
            container, key = _evaluate(frame, local, container), _evaluate(frame, local, key)
            if type(container) is dict and type(key) in (int, str):
                return container.get(key, UNKNOWN)
            if (
                type(container) in (list, tuple)
                and type(key) is int
                and -len(container) <= key < len(container)
            ):
                return container[key]
    return UNKNOWN


@functools.lru_cache(maxsize=64)
def _call_site(code: types.CodeType, offset: int) -> CallSite | None:
    """Follows the value stack up to `offset`. Only its top matters, so a handler's can begin empty."""
    while offset > 0 and code.co_code[offset] == _CACHE:  # where the caller of a timed call's wrapper is
        offset -= 2
    stack: list[Expression] | None = []
    at_targets: dict[int, list[Expression]] = {}
    keywords: tuple[str, ...] = ()
    for step in dis.get_instructions(code):
        stack = _merged(stack, at_targets.pop(step.offset, None))
        if step.opname == "PRECALL":  # of Python 3.11, where either this or the next makes the call
            continue
        if step.opname == "KW_NAMES":
            keywords = code.co_consts[step.arg or 0]
            continue
        if step.offset >= offset:
            return _read_call(step, stack, keywords) if step.opname in _CALLS else None
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            jumped = _after(step, stack, jump=True)
            at_targets[step.argval] = _merged(jumped, at_targets.get(step.argval))
        stack, keywords = None if step.opname.startswith(_NO_NEXT) else _after(step, stack, jump=False), ()
    return None


def _merged(one: list[Expression] | None, other: list[Expression] | None) -> list[Expression]:
    if one is None or other is None:
        return one or other or []
    return [a if a == b else () for a, b in zip(one[::-1], other[::-1], strict=False)][::-1]


def _effect(step: dis.Instruction, *, jump: bool = False) -> int:
    if step.opname == "CALL":  # with that of a PRECALL
        return -1 - (step.arg or 0)
    return dis.stack_effect(step.opcode, step.arg, jump=jump)


def _after(step: dis.Instruction, stack: list[Expression], *, jump: bool) -> list[Expression]:
    name, value, effect = step.opname, step.argval, _effect(step, jump=jump)
    before, last = [(), (), *stack][-2:]
    results: list[Expression] = [] if name.startswith(_NO_RESULT) else [()] * max(1, effect)
    if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
        results = [("const", value)]
    elif name == "PUSH_NULL":
        results = [_NULL]
    elif name == "LOAD_GLOBAL":
        results = [("global", value)]
        if effect == 2:
            results.insert(0 if sys.version_info < (3, 13) else 1, _NULL)
    elif name in ("LOAD_ATTR", "LOAD_METHOD"):
        results = [("attr", last, value)] * (effect + 1)
    elif name == "STORE_FAST_LOAD_FAST":
        results = [("local", value[1])]
    elif name.startswith(("LOAD_FAST", "LOAD_NAME", "LOAD_DEREF")):
        results = [("local", each) for each in (value if isinstance(value, tuple) else [value])]
    elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and step.argrepr == "[]"):
        results = [("item", before, last)]
    return stack[: max(0, len(stack) + effect - len(results))] + results


def _read_call(step: dis.Instruction, stack: list[Expression], keywords: tuple[str, ...]) -> CallSite | None:
    count = 1 - _effect(step)
    if len(stack) < count:
        return None
    slots = stack[-count:]
    callee = slots[1] if slots[0] == _NULL else slots[0]
    if step.opname.endswith("_KW"):
        keywords = slots.pop()[1]
    given = [] if step.opname.endswith("_EX") else slots[len(slots) - (step.arg or 0) :]
    keys: list[int | str] = [*range(len(given) - len(keywords)), *keywords]
    return callee, dict(zip(keys, given, strict=True))

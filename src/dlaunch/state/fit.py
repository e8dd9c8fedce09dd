"""Whether a commit still fits the script's values.

A script changes the form of its values as it runs: an optimizer gains its state, and a list grows. So a
commit also records the form in which the script first gave them. A value fits if it has either form.
"""

from __future__ import annotations

from typing import Any

from dlaunch.launcher.commits.client import StateError
from dlaunch.state.plain import items_of, kind_of
from dlaunch.state.values import Node

Form = str | list[str]  # in words; for a dict, its keys
Forms = dict[str, Form]  # by path
_SCALAR = "a scalar"
_CONTAINERS = ("dict", "list", "tuple")


def forms_of(node: Node, path: str) -> Forms:
    """Of this value and all that it holds, but for scalars."""
    kind = kind_of(node)
    if kind == "object":
        return forms_of(node["object"], path)
    forms = {} if kind == "scalar" else {path: _form(node)}
    if kind in _CONTAINERS:
        for key, item in items_of(node):
            forms |= forms_of(item, f"{path}/{key}")
    return forms


def check(committed: Node, given: Node, path: str, initial: Forms) -> None:
    kind = kind_of(given)
    if kind == kind_of(committed) == "object":
        return check(committed["object"], given["object"], path, initial)
    old, new = _form(committed), _form(given)
    if isinstance(old, list) and isinstance(new, list):
        check_keys(old, new, path, initial)
    elif new != old and new != initial.get(path, _SCALAR):
        old, new = ("a dict" if isinstance(form, list) else form for form in (old, new))
        raise misfit(path, f"is {old} in the commit, but {new} in the script")
    if kind == kind_of(committed) and kind in _CONTAINERS:
        items: dict[Any, Node] = dict(items_of(given))
        for key, item in items_of(committed):
            if key in items:
                check(item, items[key], f"{path}/{key}", initial)
    return None


def check_keys(committed: list[str], given: list[str], path: str, initial: Forms) -> None:
    first = initial.get(path)
    expected = set(first if isinstance(first, list) else committed)
    if set(given) in (set(committed), expected):
        return
    prefix = f"{path}/" if path else ""
    if extra := sorted(set(given) - expected - set(committed)):
        raise misfit(prefix + extra[0], "is in the script, but not in the commit")
    if missing := sorted((expected & set(committed)) - set(given)):
        raise misfit(prefix + missing[0], "is in the commit, but not in the script")


def misfit(path: str, problem: str) -> StateError:
    return StateError(
        f"the committed state no longer fits the script: {path} {problem}. "
        "Undo that change, or start afresh as a new job, without the old --state-dir"
    )


def _form(node: Node) -> Form:
    match kind := kind_of(node):
        case "dict":
            return [str(key) for key, _ in items_of(node)]
        case "list" | "tuple":
            return f"a {kind} of {len(node if kind == 'list' else node['tuple'])}"
        case "array":
            return f"a {node['array']} array of {node['dtype']} with shape {tuple(node['shape'])}"
        case "generator":
            return f"a {node['generator']}"
    return "an object with a state_dict" if kind == "object" else _SCALAR

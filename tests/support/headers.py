"""Have a C++ compiler compare our ctypes declarations with a vendor's real header."""

import ctypes

from dlaunch.collectives.engines.ccl.nccl_api import DTYPES, TEXT_SIGNATURES

_KINDS = {
    "pointer": "is_pointer_v<T> && sizeof(T) == N",
    "points_to": "is_pointer_v<T> && sizeof(remove_pointer_t<T>) == N",
    "record": "is_class_v<T> && sizeof(T) == N",
    "number": "(is_integral_v<T> || is_enum_v<T>) && sizeof(T) == N",
}


def _shape(c_type):
    if issubclass(c_type, ctypes._Pointer):
        return f"points_to<{ctypes.sizeof(c_type._type_)}>"
    family = "record" if issubclass(c_type, ctypes.Structure) else "number"
    return f"{'pointer' if c_type is ctypes.c_void_p else family}<{ctypes.sizeof(c_type)}>"


def declared(name, result, *arguments):
    """The fact that a function has these types."""
    return f"matches<{', '.join(map(_shape, (result, *arguments)))}>({name})"


def facts_of(binding, prefix):
    """What a vendor's module takes for granted: its dtypes, ops and signatures."""
    facts = [f"{prefix}{name.capitalize()} == {code}" for name, code in (DTYPES | binding.OPS).items()]
    for table, result in ((binding.SIGNATURES, ctypes.c_int), (TEXT_SIGNATURES, ctypes.c_void_p)):
        facts += [declared(prefix + name, result, *types) for name, types in table.items()]
    return [*facts, f"{prefix}Success == 0"]


def asserting(folder, header, facts):
    """A C++17 source file that compiles only if all the facts hold."""
    lines = [f"#include <{header}>", "#include <type_traits>", "using namespace std;"]
    lines += [
        f"template <int N> struct {name} {{ template <class T> static constexpr bool is = {rule}; }};"
        for name, rule in _KINDS.items()
    ]
    lines.append(
        "template <class Ours, class... Our, class R, class... A> constexpr bool matches(R (*)(A...))"
        "{ return Ours::template is<R> && (Our::template is<A> && ...); }"
    )
    source = folder / "facts.cpp"
    source.write_text("\n".join([*lines, *(f"static_assert({fact});" for fact in facts)]))
    return source

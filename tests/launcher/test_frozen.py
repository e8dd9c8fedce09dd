"""Our frozen dataclasses behave as the standard library's."""

import copy
import dataclasses
import pickle

import pytest

from dlaunch.launcher import frozen


def define(decorator):
    @decorator(frozen=True, kw_only=True)
    class Base:
        named: int = 9

    @decorator(frozen=True)
    class Sample(Base):
        first: int
        second: tuple = dataclasses.field(default_factory=tuple)
        secret: str = dataclasses.field(default="", repr=False)
        aside: int = dataclasses.field(default=0, compare=False)

    return Sample


@pytest.mark.parametrize(
    "source",
    [
        "repr(S(1, (2,), 'x', named=3)), list(vars(S(aside=4, first=1)).items()), S.__match_args__",
        "S(1) == S(1, aside=2), S(1) == S(2), S(1) == 1, S(1) != S(1, named=0), hash(S(1, aside=2))",
        "dataclasses.asdict(dataclasses.replace(S(1), second=(3,))), vars(copy.deepcopy(S(1)))",
        *("S()", "S(1, first=1)", "S(1, other=1)", "S(1, 2, 3, 4, 5)", "hash(S([]))"),
        *("setattr(S(1), 'first', 2)", "setattr(S(1), 'other', 2)", "delattr(S(1), 'first')"),
    ],
)
def test_it_gives_the_same_value_or_error(source):
    def outcome(decorator):
        try:
            return eval(source, {"S": define(decorator), "dataclasses": dataclasses, "copy": copy})
        except (TypeError, AttributeError) as error:
            return type(error)

    assert outcome(frozen.dataclass) == outcome(dataclasses.dataclass)


def test_each_instance_has_its_own_default_and_can_be_pickled():
    from dlaunch.launcher.rendezvous.messages import RendezvousConfig

    one, other = RendezvousConfig(), RendezvousConfig()
    assert one.expected_hosts is not other.expected_hosts
    assert pickle.loads(pickle.dumps(one)) == other

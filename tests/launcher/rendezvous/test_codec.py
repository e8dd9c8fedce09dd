import pytest

from dlaunch.launcher import codec
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.rendezvous.messages import Halt, Order

ORDER = {"kind": "wait", "epoch": 1, "leader": "a", "run": "r", "attempt": 0}


def test_a_message_survives_the_round_trip():
    outcome = Outcome(Failure("exit", "na\xefve \udc80", 3, rank=0), 2)
    order = Order("done", 1, "a", "r", 0, halt=Halt(15, 3), outcome=outcome, notes=["x"])
    assert codec.loads(Order, codec.dumps(order)) == order


def test_unknown_fields_are_passed_over():
    assert codec.build(Order, {**ORDER, "later": 1}) == Order(**ORDER)


@pytest.mark.parametrize("wrong", [{"kind": "dance"}, {"epoch": "1"}, {"notes": "text"}, {"halt": {}}])
def test_a_value_of_another_shape_is_refused(wrong):
    with pytest.raises(ValueError):
        codec.build(Order, {**ORDER, **wrong})

from dlaunch.launcher.rendezvous.queries import RequestVerifier, sign


def test_a_signature_is_good_for_one_use_of_one_request_to_one_node():
    gate, proof = RequestVerifier("key"), sign("key", "stacks", "answers/1")
    assert not gate.admits("stacks", "answers/1", "")
    assert not gate.admits("stacks", "answers/1", "\udcff")
    assert not gate.admits("stop", "answers/1", proof)
    assert not gate.admits("stacks", "answers/2", proof)
    assert not RequestVerifier("another").admits("stacks", "answers/1", proof)
    assert gate.admits("stacks", "answers/1", proof)
    assert not gate.admits("stacks", "answers/1", proof)
    assert gate.admits("status", "answers/3", "")

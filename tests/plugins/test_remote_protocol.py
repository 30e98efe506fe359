"""A session fed by hand, with requests that our client would never send."""

import random
import sys
from pathlib import Path

import attrs
import msgspec
import numpy as np
import pytest

import ext
from ext import lang as kl
from ext import serving
from ext.compiler import dtypes_with
from ext.errors import RemoteError
from ext_backend_remote import protocol
from ext_backend_remote.client import dialling
from ext_backend_remote.failures import error_of
from ext_backend_remote.protocol import Allocate, Ask, Call, Failure, Free, Hello, Load, Read, Signature, Sync, Write
from ext_backend_remote.server.policy import Policy
from ext_backend_remote.server.session import Session, served_ops

sys.path.append(str(Path(__file__).parent))
from remote_ops import Labelled, Odd, Served

FOUR = ((4,), "float32", (1,), 0)


def new_session(device="ndarray", **policy):
    return Session([ext.device(device)], Policy(1 << 20, **policy), served_ops())


def send(session, *requests):
    return [protocol.decode_reply(reply) for reply in session.feed(protocol.encode(requests))]


def opened(**options):
    """Handle 1 holds four floats."""
    session = new_session(**options)
    send(session, Hello(protocol.VERSION), Allocate(1, 16), Write(1, 0, np.float32([1, 2, 3, 4]).tobytes()))
    return session


def signature(function, arguments, inputs, **expected):
    op = getattr(function, "__ext_op__", None) or serving.find_op(function)
    return protocol.encode(Signature(op.id, op.parameters, arguments, inputs, **expected))


def refusal(session, *requests):
    reply = send(session, *requests)[-1]
    assert isinstance(reply, Failure)
    return f"{reply.classes[0][1]}: {reply.message}"


def test_another_version_is_refused_with_both_numbers():
    assert "version 1, and the client 2" in refusal(new_session(), ["Hello", 2, None, "a later field"])
    with pytest.raises(RemoteError, match="starts with Hello"):
        send(new_session(), Sync(True))


@pytest.mark.parametrize(
    "layout",
    [
        ((5,), "float32", (1,), 0),
        ((4,), "float32", (1,), 1),
        ((2,), "float32", (-1,), 0),
        ((4,), "float64", (1,), 0),
        ((2, 2), "float32", (1 << 62, -(1 << 62)), 0),
        ((1 << 40, 1 << 40), "float32", (0, 0), 0),
    ],
)
def test_a_layout_must_lie_inside_its_buffer(layout):
    assert "OutOfBounds" in refusal(opened(), Ask(signature(ext.negative, [["tensor", 0]], [layout]), [1]))


def test_a_signature_that_has_run_is_proved_again_for_each_buffer():
    session = opened()
    negate = signature(ext.negative, [["tensor", 0]], [FOUR], result=["tensor", 0], outputs=[((4,), "float32")])
    (data,) = send(session, Call(negate, [1], [2], []), Call(negate, [2], [3], []), Read(3, 0, 16))
    assert np.frombuffer(data.data, np.float32).tolist() == [1, 2, 3, 4]
    assert "has 15 bytes" in refusal(session, Allocate(4, 15), Call(negate, [4], [5], []), Read(5, 0, 16))


def test_a_false_prediction_gains_no_memory():
    huge = signature(ext.negative, [["tensor", 0]], [((1 << 24,), "float32", (0,), 0)], outputs=[((1,), "float32")])
    assert "OutOfMemory" in refusal(opened(device="cpu"), Call(huge, [1], [2], []), Read(2, 0, 4))
    more = signature(ext.negative, [["tensor", 0]], [FOUR], result=["tensor", 0], outputs=[((99,), "float32")])
    assert "ShapeError" in refusal(opened(), Call(more, [1], [2], []), Read(2, 0, 396))


def test_an_internal_op_cannot_be_led_outside_its_tensors():
    window = ["tuple", ["range", 1000, 1004, 1]]
    embed = signature("ext.embed", [["tensor", 0], ["tuple", 4], window], [FOUR])
    assert "OutOfBounds" in refusal(opened(device="cpu"), Ask(embed, [1]))
    assert "has no op" in refusal(opened(), Ask(signature("ext.window", [["tensor", 0], window], [FOUR]), [1]))
    matrices = [((1, 4), "float32", (4, 1), 0), ((2, 2), "float32", (2, 1), 0)]
    product = signature("ext.primitives.matrix_product", [["tensor", 0], ["tensor", 1]], matrices)
    assert "do not multiply" in refusal(opened(), Ask(product, [1, 1]))


def test_a_client_cannot_name_another_device_or_any_class_that_it_likes():
    assert "DeviceMismatch" in refusal(opened(), Ask(signature(ext.full, [1, 0.0, None, "cpu"], []), []))
    for tree in (["struct", "argparse", "Namespace", ["dict"]], ["record", "builtins", "list"], ["enum", "this", "s"]):
        assert "KindMismatch" in refusal(opened(), Ask(signature(Odd.echo, [["tensor", 0], tree], [FOUR]), [1]))
    assert "this" not in sys.modules


def test_a_handle_is_only_its_own_sessions_and_only_until_it_is_freed():
    ours, theirs = opened(), opened()
    send(theirs, Allocate(2, 16))
    assert "handle 2 has been freed, or was never" in refusal(ours, Read(2, 0, 16))
    negate = signature(ext.negative, [["tensor", 0]], [FOUR], result=["tensor", 0], outputs=[((4,), "float32")])
    chain = [Free(1), Call(negate, [1], [5], []), Call(negate, [5], [6], []), Read(6, 0, 16)]
    assert "handle 1 has been freed" in refusal(ours, *chain)
    assert "OutOfBounds" in refusal(theirs, Read(1, 1, 16))
    assert "OutOfBounds" in refusal(theirs, Write(1, 15, b"ab"), Sync(True))


def test_a_kernel_is_refused_by_the_server_too():
    assert "--allow-kernels" in refusal(opened(), Load(2, "k", "{}"), Sync(True))
    assert "CompileError" in refusal(opened(allow_kernels=True), Load(2, "k", "{}"), Sync(True))


def keep(handle, variables, *requests):
    return protocol.Keep(handle, protocol.encode((variables, requests)))


def test_a_sequence_is_only_its_own_sessions_and_is_proved_again_for_each_buffer():
    session = opened()
    negate = signature(ext.negative, [["tensor", 0]], [FOUR], result=["tensor", 0], outputs=[((4,), "float32")])
    send(session, keep(2, [8, 9], Call(negate, [8], [9], [])))
    (data,) = send(session, protocol.Repeat(2, [1, 3]), Read(3, 0, 16))
    assert np.frombuffer(data.data, np.float32).tolist() == [-1, -2, -3, -4]
    assert "has 15 bytes" in refusal(session, Allocate(4, 15), protocol.Repeat(2, [4, 5]), Read(5, 0, 16))
    for asked, *requests in [
        (opened(), protocol.Repeat(2, [1, 6])),
        (session, protocol.Repeat(2, [1])),
        (session, Free(2), protocol.Repeat(2, [1, 6])),
    ]:
        with pytest.raises(RemoteError, match="no sequence 2"):
            send(asked, *requests)


def test_a_sequence_is_fused_and_fails_as_its_requests_would():
    session, one = opened(device="cpu"), {"result": ["tensor", 0], "outputs": [((4,), "float32")]}
    negate = signature(ext.negative, [["tensor", 0]], [FOUR], **one)
    add = signature(ext.add, [["tensor", 0], ["tensor", 1]], [FOUR, ((4,), "float32", (-1,), 3)], **one)
    requests = (
        Call(negate, [8], [20], []),
        Call(add, [20, 7], [21], []),
        Free(20),
        Call(negate, [21], [9], []),
        Free(21),
    )
    send(session, Call(negate, [1], [10], []), Call(add, [1, 1], [11], []), keep(2, [8, 7, 9], *requests))
    send(session, protocol.Repeat(2, [1, 10, 3]))
    with ext.profile() as profile:
        send(session, protocol.Repeat(2, [10, 1, 4]))
    assert [(row.name, row.calls) for row in profile.rows] == [("negative+add+negative", 1)]
    found = send(session, protocol.Repeat(2, [1, 1, 5]), *(Read(handle, 0, 16) for handle in (3, 4, 5)))
    assert [np.frombuffer(each.data, np.float32).tolist() for each in found] == [[5] * 4, [-5] * 4, [-3, -1, 1, 3]]
    assert "has 15 bytes" in refusal(session, Allocate(6, 15), protocol.Repeat(2, [1, 6, 12]), Read(12, 0, 16))
    assert session.holdings.used == 6 * 16 + 15


def test_a_sequence_allocates_zeros_within_the_clients_memory():
    session = opened()
    send(session, keep(2, [9], Allocate(9, 600_000), Write(9, 1, b"a")))
    (data,) = send(session, protocol.Repeat(2, [3]), Read(3, 0, 3))
    assert bytes(data.data) == b"\0a\0"
    assert "OutOfMemory" in refusal(session, protocol.Repeat(2, [4]), Read(4, 0, 3))


def test_a_sequence_cannot_nest_or_ask_and_all_of_them_are_limited(monkeypatch):
    for request in (protocol.Repeat(2, []), keep(3, []), Sync(True)):
        with pytest.raises(RemoteError, match="no script"):
            send(opened(), keep(2, [], request))
    monkeypatch.setattr(protocol, "MAX_SEQUENCES", 2)
    monkeypatch.setattr(protocol, "MAX_SEQUENCE_BYTES", 1000)
    large = Write(1, 0, bytes(600))
    send(opened(), keep(2, [], large), Free(2), keep(3, [], large), keep(4, []))
    for requests in ([keep(2, [], large), keep(3, [], large)], [keep(2, []), keep(3, []), keep(4, [])]):
        with pytest.raises(RemoteError, match="may keep 2 sequences, of 1000 bytes"):
            send(opened(), *requests)


def test_deep_nesting_is_refused():
    tree = 0
    for _ in range(40):
        tree = ["list", tree]
    assert "32 deep" in refusal(opened(), Ask(signature(Odd.echo, [["tensor", 0], tree], [FOUR]), [1]))
    assert "RemoteError" in refusal(opened(), Ask(b"\x94\xa1a\x90" + b"\x91" * 200_000, [1]))


@pytest.mark.parametrize("on_host", [True, False], ids=["host", "like a GPU"])
def test_what_an_upload_skips_is_zeros(on_host, monkeypatch):
    device = ext.device("ndarray")
    monkeypatch.setattr(device.engine, "allocate", lambda nbytes: np.full(nbytes, 0xEE, np.uint8))
    if not on_host:
        for module in ("ext_backend_remote.server.holdings", "ext.serving"):
            monkeypatch.setattr(f"{module}.HostEngine", type("NoEngine", (), {}))
    session = opened()
    (data,) = send(session, Allocate(2, 8), Write(2, 2, b"ab"), Write(2, 5, b"c"), Read(2, 0, 8))
    assert bytes(data.data) == b"\0\0ab\0c\0\0"
    (result,) = send(session, Ask(signature(Odd.unwritten, [["tensor", 0]], [FOUR]), [1]))
    assert bytes(send(session, Read(result.tensors[0][0], 0, 16))[0].data) == bytes(16)


def test_a_failure_of_an_unknown_class_becomes_its_nearest_known_one():
    error = error_of(Failure([("absent", "Odd"), ("os", "system"), ("builtins", "ValueError")], "no"), "there")
    assert type(error) is ValueError and str(error) == "Odd: no"
    assert type(error_of(Failure([("builtins", "SystemExit")], "no"), "there")) is RemoteError


class Tap:
    """A link straight into a session, which keeps the requests."""

    def __init__(self, session):
        self.session, self.requests = session, []

    def exchange(self, frames):
        for frame in frames:
            self.requests += msgspec.msgpack.decode(frame)
            yield from self.session.feed(frame)

    def close(self):
        pass


def test_results_are_predicted_for_the_servers_own_dtypes(monkeypatch):
    served = ext.device("ndarray")
    narrow = attrs.evolve(served.properties, dtypes=dtypes_with(int64=False, float64=False))
    monkeypatch.setattr(served, "properties", narrow)
    dialling.offered["narrow"] = Tap(new_session())
    device = ext.device("remote://narrow")
    counted = ext.arange(3, device=device)
    assert counted.dtype is ext.int32 and counted.numpy().tolist() == [0, 1, 2]
    device.close()


def test_a_server_offers_no_intrinsics(monkeypatch):
    served = ext.device("ndarray")
    monkeypatch.setattr(served, "properties", attrs.evolve(served.properties, intrinsics=frozenset({"special"})))
    assert send(new_session(), Hello(protocol.VERSION))[0].properties.intrinsics == frozenset()


@kl.kernel
def _double(x: kl.InOut):
    x[kl.global_id()] *= 2


def _mutated(value, rng):
    """One leaf or branch of a tree, replaced."""
    if isinstance(value, bytes) and value[:1] in (b"\x96", b"\x92") and rng.random() < 0.9:  # a signature or a script
        return msgspec.msgpack.encode(_mutated(msgspec.msgpack.decode(value), rng))
    if isinstance(value, list) and value and rng.random() < 0.93:
        at = rng.randrange(len(value))
        return [*value[:at], _mutated(value[at], rng), *value[at + 1 :]]
    if type(value) is int and rng.random() < 0.7:
        return rng.choice([0, -1, value + 1, value - 1, 1 << 31, 1 << 62, -(1 << 63), (1 << 64) - 1])
    return rng.choice([None, True, 0.5, "", "tensor", "int8", b"\xff", [], {}, {"a": 1}, [value], ["tensor", 9]])


def test_no_damaged_frame_does_more_than_end_its_own_session():
    dialling.offered["tap"] = tap = Tap(new_session(allow_kernels=True))
    device = ext.device("remote://tap")
    x = ext.asarray([1.0, 2.0, 3.0, 4.0], device=device)
    _double.launch(x, threads=4)
    x[:2] = Served.width(Labelled(Served.spread(x[::-2], 1.0), "a"))
    Odd.echo(x, {"a": [range(3), 1j, np.eye(2), ext.int8, ext.quant.Scheme("int4", 32), 1 << 70]})
    assert x.numpy().tolist() == [2, 2, 6, 8]

    @ext.jit
    def step(x):
        _double.launch(x, threads=4)
        return -x + 1, ext.asarray([5.0], device=device)

    assert [step(x) for _ in range(3)][-1][0].numpy().tolist() == [-15, -15, -47, -63]
    device.close()
    assert {"Keep", "Repeat"} <= {request[0] for request in tap.requests}

    rng, ops, ended, failed = random.Random(0), served_ops(), 0, 0
    for turn in range(500):
        if turn % 2:
            frame = bytearray(msgspec.msgpack.encode(tap.requests))
            for _ in range(rng.randint(1, 3)):
                at = rng.randrange(len(frame))
                frame[at : at + rng.choice([1, 1, 1, 0, 9])] = rng.randbytes(1)
        else:
            frame = msgspec.msgpack.encode(_mutated(tap.requests, rng))
        session = Session([ext.device("ndarray")], Policy(1 << 20, allow_kernels=True), ops)
        try:
            replies = list(session.feed(bytes(frame)))
        except RemoteError:
            ended += 1
        else:
            failed += any(isinstance(protocol.decode_reply(reply), Failure) for reply in replies)
        session.close()
    assert ended > 40 and failed > 40

"""What release 0.1.0 stored or sent opens whole. `samples.py` wrote the files."""

import json
import pickle
import shutil
import sys
import typing
from pathlib import Path

import msgspec
import numpy as np
from support import run

import ext
from ext import serving
from ext.compiler import serial
from ext.reference.interpreter import interpret
from ext_backend_remote import protocol, values
from ext_backend_remote.server.policy import Policy
from ext_backend_remote.server.running import _Prepared
from ext_backend_remote.server.session import Session, served_ops

sys.path.append(str(Path(__file__).parent))
import samples

FOLDER = Path(__file__).with_name("version_1")


def check_quantized(tensors):
    with np.load(FOLDER / "dequantized.npz") as expected:
        assert set(tensors) == set(expected) >= {*samples.SCHEMES, *samples.GGUF_TYPES}
        for name, q in tensors.items():
            assert (q.kind, q.dtype) == ("quantized", ext.bfloat16 if name == "per tensor" else ext.float32)
            found = ext.quant.dequantize(ext.asarray(q, device="ndarray")).numpy()
            np.testing.assert_array_equal(found.astype("f"), expected[name], name)


def check_dense(tensors, names):
    assert set(tensors) == set(names)
    for name, x in tensors.items():
        np.testing.assert_array_equal(x.numpy(), samples.DENSE[name], strict=True)


def test_weights():
    weights = ext.quant.load(FOLDER / "weights.safetensors")
    assert weights.metadata == {"by": "é"}
    check_quantized({name: q for name, q in weights.items() if not name.startswith("dense ")})
    dense = {name.removeprefix("dense "): x for name, x in weights.items() if name.startswith("dense ")}
    check_dense(dense, samples.DENSE.keys() - {"complex128"})


def test_a_pickle_finds_each_public_function_and_class_where_it_was():
    """The file has the module and the name that the release's pickles give for each."""
    code = """if True:
        import pickle, sys
        for line in open(sys.argv[1]):
            assert callable(pickle.loads("c{}\\n{}\\n.".format(*line.split()).encode())), line
        assert callable(sys.modules["ext"].nn.attention)
    """
    run(sys.executable, "-c", code, FOLDER / "pickled_names.txt")


def test_pickles():
    quantized, dense, (view, tracked, meta, dtype) = pickle.loads((FOLDER / "tensors.pickle").read_bytes())
    check_quantized(quantized)
    check_dense(dense, samples.DENSE)
    assert view.numpy().tolist() == [[2, 5], [1, 4], [0, 3]] and not view.tracked
    assert tracked.tracked and tracked.detach().numpy().tolist() == [1, 1]
    assert (meta.device.backend, meta.shape, dtype) == ("meta", (2, 3), ext.bfloat16)


def test_serialised_ir():
    kernel, out = serial.loads((FOLDER / "kernel.json").read_text()), np.zeros(2, "f")
    parameters = kernel.parameters.pack(4.0, 0, 4, 0, 2, 1)  # the scale, each view's offset and length, the groups
    interpret(kernel, ext.device("ndarray").properties, [np.float32([16, 9, 4, 1]), out], parameters)
    assert out.tolist() == [2 + (2 + 6) + 18, 2 + (2 + 6 + 8) + 18]


def test_tuning_results(tmp_path, monkeypatch):
    monkeypatch.setenv("EXT_CACHE_DIR", str(shutil.copytree(FOLDER / "tuning", tmp_path / "cache")))
    samples.tuned(runs := [])
    assert runs == [1]


def test_remote_messages():
    session, seen = Session([ext.device("cpu")], Policy(1 << 20, allow_kernels=True), served_ops()), set()
    for frame, replies in msgspec.msgpack.decode((FOLDER / "session.msgpack").read_bytes()):
        seen.update(map(type, protocol.decode_requests(frame)))
        for ours, stored in zip(
            *(map(protocol.decode_reply, each) for each in (session.feed(frame), replies)), strict=True
        ):
            seen.add(type(stored))
            assert type(ours) is type(stored), ours
            if isinstance(stored, protocol.Welcome):
                assert ours.version == stored.version and stored.properties.dtypes <= ours.properties.dtypes
            elif isinstance(stored, protocol.Failure):
                assert ours.classes[0] == stored.classes[0]
            else:
                assert protocol.encode(ours) == protocol.encode(stored)
    session.close()
    assert seen == {*typing.get_args(protocol.Request), *typing.get_args(protocol.Reply)}


def test_an_implementation_may_take_the_parameters_that_its_op_had_then():
    code = """if True:
        import ext, numpy as np

        @ext.implements(ext.nn.cross_entropy, "ndarray", replace=True)
        def _(logits, labels, *, reduction):
            return np.array(-1, logits.dtype)

        @ext.implements(ext.diff, "ndarray", replace=True)
        def _(x, /, *, axis, n, prepend, append):
            return np.array([axis, n], x.dtype)

        x, labels = ext.zeros((2, 4), device="ndarray"), ext.asarray([0, 1], device="ndarray")
        assert ext.diff(x, axis=0, n=3).numpy().tolist() == [0, 3]
        assert ext.nn.cross_entropy(x, labels).item() == -1
        assert np.isclose(ext.nn.cross_entropy(x, labels, ignore_index=0).item(), np.log(4))
    """
    run(sys.executable, "-c", code)


RELEASED_OPS = json.loads((FOLDER / "ops.json").read_text())  # the parameters of each op that its server offered


def test_a_server_takes_every_op_with_the_parameters_that_it_had_then():
    assert RELEASED_OPS.keys() <= served_ops()
    for id, names in RELEASED_OPS.items():
        _Prepared(protocol.encode(protocol.Signature(id, tuple(names), [None] * len(names), [])), ext.device("cpu"))


def test_the_private_ops_that_have_changed_since_give_what_they_gave():
    cpu, rng = ext.device("cpu"), np.random.default_rng(0)

    def served(id, *args):
        args = [ext.asarray(each, device=cpu) if isinstance(each, np.ndarray) else each for each in args]
        tensors = []
        trees = [values.pack(each, cpu, tensors) for each in args]
        layouts = [protocol.strided(serving.layout_of(each)) for each in tensors]
        prepared = _Prepared(protocol.encode(protocol.Signature(id, tuple(RELEASED_OPS[id]), trees, layouts)), cpu)
        return prepared.entry(cpu, *(values.unpack(tree, cpu, tensors) for tree in prepared.trees)).numpy()

    x, index, sums = rng.standard_normal((2, 5, 3), "f"), rng.integers(0, 4, (2, 5, 3)), np.zeros((2, 4, 3), "f")
    np.add.at(sums, (np.arange(2)[:, None, None], index, np.arange(3)), x)
    key = ext.random.key(7, device=cpu)
    draws = served("ext.random._draw", *key, np.arange(9, dtype=np.uint32), np.uint32(1000), "below", 0)
    for found, expected in [
        (served("ext.spread", x, index, 4), sums),
        (served("ext.running_sum", x), x.cumsum(1)),
        (served("ext.running_product", x), x.cumprod(1)),
        (served("ext.linalg.singular_values", x), np.linalg.svdvals(x)),
        (draws, ext.random.integers(key, 0, 1000, 9, dtype=ext.uint32).numpy()),
    ]:
        np.testing.assert_allclose(found, expected, rtol=1e-5, strict=True)

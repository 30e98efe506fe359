"""`ext.jit`: what keys a trace, what it captures, and what it refuses."""

import dataclasses
import threading
import types
import weakref

import numpy as np
import pytest

import ext
from ext import FloatTensor, errors
from ext import lang as kl
from ext.testing import assert_close


def tensor(*values):
    return ext.asarray(np.array(values, np.float32))


def counted(function, **options):
    """The jitted function, and a list with an item for each time that its Python ran."""
    runs = []

    def run(*args, **kwargs):
        runs.append(None)
        return function(*args, **kwargs)

    return ext.jit(run, **options), runs


def test_shapes_and_plain_arguments_key_a_trace_and_offsets_do_not():
    scale, runs = counted(lambda x, by=1: x * by)
    data = ext.arange(64.0)
    for start in range(0, 64, 8):
        assert_close(scale(data[start : start + 8], 3), 3 * np.arange(start, start + 8))
    assert len(runs) == 1
    for by in (2, 2.0, 0.0, -0.0, 2, 2.0, 0.0, -0.0):
        assert scale(data[1:3], by=by).numpy().tobytes() == (np.float32([1, 2]) * by).tobytes()
    assert len(runs) == 5
    with pytest.raises(errors.KindMismatch, match="ndarray cannot be hashed"):
        scale(data, np.ones(64))


def test_only_the_most_recent_traces_are_kept():
    double, runs = counted(lambda x: x * 2, max_traces=2)
    for n in (1, 2, 1, 3, 1, 2):
        assert double(ext.ones(n)).shape == (n,)
    assert len(runs) == 4


@ext.struct
class Pair:
    left: FloatTensor
    right: FloatTensor


def test_arguments_and_results_nest_and_may_be_quantized():
    @ext.jit
    def layer(pair, weights):
        y = ext.nn.linear(pair.left, weights["w"])
        return {"pair": Pair(y, y + pair.right), "packed": ext.quant.quantize(y, "int8"), "label": "y"}

    for seed in range(3):
        x, w = (ext.asarray(each) for each in np.random.default_rng(seed).standard_normal((2, 32, 32), np.float32))
        q = ext.quant.quantize(w, "int4")
        found, expected = layer(Pair(x, w), {"w": q}), x.numpy() @ ext.quant.dequantize(q).numpy().T
        assert_close(found["pair"].right, expected + w.numpy(), atol=1e-4)
        assert_close(ext.quant.dequantize(found["packed"]), expected, atol=0.2)
        assert found["label"] == "y"


def test_an_argument_that_is_also_captured_stays_apart_from_it():
    w, v = tensor(1, 2), tensor(10, 20)
    plus = ext.jit(lambda x: x + w)
    assert [plus(x).numpy().tolist() for x in (w, v, w, v)] == [[2, 4], [11, 22]] * 2

    @ext.jit
    def shift(x):
        before = w * 1
        x += 1
        return w - before

    assert [shift(x).numpy().tolist() for x in (v, v, w, w, v)] == [[0, 0], [0, 0], [1, 1], [1, 1], [0, 0]]


def test_arguments_that_share_memory_get_a_trace_of_their_own():
    @ext.jit
    def shift(a, b):
        a += 1
        return b * 2

    for _ in range(2):
        x, y = tensor(1), tensor(1)
        assert (shift(x, y).item(), shift(y, y).item()) == (2, 4)
        data = np.ones(1, np.float32)
        assert shift(ext.from_dlpack(data), ext.from_dlpack(data)).item() == 4


class Model:
    def __init__(self):
        self.w = tensor(1)

    @ext.jit
    def apply(self, x):
        return x * self.w


def test_a_captured_tensor_or_number_that_is_replaced_is_noticed():
    model, x, rate = Model(), tensor(3), 1.0
    scaled = ext.jit(ext.grad(lambda x: ext.sum(x * rate)))
    for value in (2.0, 5.0):
        model.w, rate = tensor(value), value
        assert [(model.apply(x).item(), scaled(x).item()) for _ in range(2)] == [(3 * value, value)] * 2
    model.w *= 2
    assert model.apply(x).item() == 30


GAIN = 2.0


@kl.elementwise
def amplify(x):
    return x * GAIN


def test_a_value_that_a_kernel_captures_is_noticed(monkeypatch):
    twice = ext.jit(lambda x: amplify(amplify(x)))
    assert [twice(tensor(1)).item() for _ in range(2)] == [4, 4]
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert [twice(tensor(1)).item() for _ in range(2)] == [9, 9]


def test_a_function_that_keeps_its_own_tensors_runs_every_time_and_warns():
    history = []
    log = ext.jit(lambda x: history.append(x * 2))
    with pytest.warns(UserWarning, match="keeps a tensor"):
        for n in range(4):
            log(tensor(n))
    assert [each.item() for each in history] == [0, 2, 4, 6]


def test_host_data_is_a_constant_and_is_fresh_where_it_is_written_or_returned():
    @ext.jit
    def f(x):
        total = ext.asarray([1.0, 2.0])
        total += x * ext.asarray([2.0, 3.0])
        return total, ext.asarray([7.0])

    for n in range(3):
        total, seven = f(tensor(n, n))
        assert (total.numpy().tolist(), seven.item()) == ([1 + 2 * n, 2 + 3 * n], 7)
        seven += 1


@pytest.mark.parametrize("read", [float, np.asarray, np.from_dlpack, ext.nonzero, lambda x: x.to("ndarray")])
def test_reading_a_value_is_an_error_that_shows_the_line(read):
    @ext.jit
    def f(x):
        assert "<traced>" in repr(x)
        return read(x + 1)

    with pytest.raises(errors.TracingError, match=r"test_jit.py\", line \d+\n.*(read\(x \+ 1\)|x.to)"):
        f(tensor(1))
    assert tensor(1).item() == 1


def test_changing_an_argument_list_is_refused():
    @ext.jit
    def update(weights):
        weights[0] = weights[0] + 1

    with pytest.raises(errors.TracingError, match="return the new one"):
        update([tensor(1)])


def test_gradients_work_inside_and_outside():
    def descend(w):
        return (w - 0.25 * ext.gradients(ext.sum(w * w))[w]).track()

    step, runs = counted(descend)
    w = tensor(8).track()
    for _ in range(3):
        w = step(w)
    assert (w.item(), w.tracked, len(runs)) == (1, True, 1)
    cube = ext.jit(lambda x: ext.sum(x * x * x))
    assert [ext.grad(cube)(tensor(n)).item() for n in (1, 2, 3)] == [3, 12, 27]
    assert [ext.jit(ext.grad(cube, checkpointing="balanced"))(tensor(2)).item(), cube(tensor(2)).item()] == [12, 8]


def test_a_replayed_write_is_seen_by_a_pending_gradient():
    x, clear = tensor(1), ext.jit(lambda x: x.__setitem__(..., 0))
    clear(x)
    leaf = tensor(2).track()
    y = ext.sum(leaf * x)
    clear(x)
    with pytest.raises(errors.Overwritten):
        ext.gradients(y)


@ext.extension("cpu")
class Host:
    @staticmethod
    def positive(x: FloatTensor) -> FloatTensor: ...

    @staticmethod
    def reverse(x: ext.Mut[FloatTensor]) -> None: ...


ext.implements(Host.positive, "cpu")(lambda x: x[x > 0])


@ext.implements(Host.reverse, "cpu")
def _(x):
    x[:] = x[::-1].copy()


def test_a_native_op_is_called_again_and_must_keep_its_shape():
    @ext.jit
    def f(x):
        y = x * 2
        Host.reverse(y)
        Host.positive(x)
        return Host.positive(y) + 1

    assert [f(tensor(n, -1, 5)).numpy().tolist() for n in (1, 2)] == [[11, 3], [11, 5]]
    assert f.explain().count("Host.positive") == 1
    with pytest.raises(errors.TracingError, match="depends on data"):
        f(tensor(1, 1, 1))


def test_a_trace_keeps_no_argument_or_result_alive():
    f = ext.jit(lambda x: ext.nn.softmax(x * 2))
    for _ in range(3):
        x = ext.ones((2, 3))
        buffers = [weakref.ref(each._storage.buffer) for each in (x, f(x))]
        del x
        assert [each() for each in buffers] == [None, None]


def test_threads_share_a_jitted_function():
    f, wrong = ext.jit(lambda x: ext.sum(ext.nn.softmax(x) * x) * 2), []

    def work(n):
        x = ext.full(50_000, float(n))
        wrong.extend(n for _ in range(50) if abs(f(x).item() - 2 * n) > 1e-3)

    threads = [threading.Thread(target=work, args=(n,)) for n in range(8)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert wrong == []


class Cell:
    gain = 1.0

    def __init__(self):
        self.h, self.options = tensor(0), {"shift": 0.0}

    def scaled(self, x):
        return x * self.gain * GAIN + self.options["shift"]

    @ext.jit
    def read(self, x):
        return self.scaled(x) + self.h

    @ext.jit
    def step(self, x):
        self.h = self.h + x
        return self.h


def test_attributes_containers_and_helpers_are_followed(monkeypatch):
    cell, schedule, x = Cell(), tensor(10, 20), tensor(1)
    changes = [
        (2, lambda: None),
        (6, lambda: setattr(cell, "gain", 3.0)),
        (7, lambda: cell.options.update(shift=1.0)),
        (13, lambda: monkeypatch.setitem(globals(), "GAIN", np.float32(4))),
        (23, lambda: setattr(cell, "h", schedule[:1])),
        (33, lambda: setattr(cell, "h", schedule[1:])),
    ]
    for expected, change in changes:
        change()
        assert [cell.read(x).item() for _ in range(2)] == [expected] * 2
    assert cell.read.explain(x).count("kernel") == 1


def test_state_that_is_kept_and_returned_moves_on():
    cell = Cell()
    with pytest.warns(UserWarning, match="keeps a tensor"):
        states = [cell.step(tensor(1)) for _ in range(4)]
    assert [each.item() for each in states] == [1, 2, 3, 4]


def test_an_instance_and_its_traces_end_together():
    cell = Cell()
    assert [cell.read(tensor(1)).item() for _ in range(2)] == [2, 2]
    references = weakref.ref(cell), weakref.ref(cell.h._storage.buffer)
    del cell
    assert [each() for each in references] == [None, None]


def test_a_record_with_more_than_its_fields_and_an_opaque_result_are_right():
    @dataclasses.dataclass
    class Settings:
        w: FloatTensor
        training = True

    settings, f = Settings(tensor(3)), ext.jit(lambda s: types.SimpleNamespace(y=s.w * (1 if s.training else 2)))
    settings.training = False
    assert f(settings).y.item() == 6
    settings.w += 1
    assert f(settings).y.item() == 8


def test_the_same_leaf_twice_differs_from_two_leaves():
    slope, w = ext.jit(lambda a, b: ext.gradients(ext.sum(a * b))[a]), tensor(3).track()
    assert [slope(w, other).item() for other in (w, w, w.track(), w.track())] == [6, 6, 3, 3]


def test_an_import_that_overlaps_a_captured_tensor_is_noticed():
    x = tensor(1, 2, 3)
    mirror = ext.jit(lambda y: x.__setitem__(..., y[::-1] * 1))
    for given in (tensor(1, 2, 3), tensor(3, 2, 1), ext.from_dlpack(np.from_dlpack(x))):
        mirror(given)
    assert x.numpy().tolist() == [3, 2, 1]


def test_a_bad_index_changes_nothing_in_a_replay():
    x = tensor(1, 1)
    put = ext.jit(lambda index: x.__setitem__(index, 7.0))
    put(ext.asarray([1]))
    with pytest.raises(errors.OutOfBounds):
        put(ext.asarray([9]))
    assert x.numpy().tolist() == [1, 7]


def test_arguments_that_never_repeat_get_a_warning():
    scale = ext.jit(lambda x, by: x * by, max_traces=2)
    with pytest.warns(UserWarning, match="over 2 values"):
        assert [scale(tensor(1), float(n)).item() for n in range(6)] == [0, 1, 2, 3, 4, 5]

"""`ext.jit`: what keys a trace, what it captures, and what it refuses."""

import copy
import dataclasses
import gc
import pickle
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
        wrong.extend(n for _ in range(12) if abs(f(x).item() - 2 * n) > 1e-3)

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


def test_a_bad_index_stops_a_replay_at_the_same_write_as_an_eager_call(device):
    def gather(total, i):
        before[...] += 1
        total += x[i]
        after[...] += 1

    x, jitted = ext.asarray([1.0, 2.0], device=device), ext.jit(gather)
    before, total, after = (ext.zeros((), device=device) for _ in range(3))
    for _ in range(2):
        jitted(total, ext.asarray(1, device=device))
    with pytest.raises(errors.OutOfBounds, match="index 7"):
        jitted(total, ext.asarray(7, device=device))
    jitted(total, ext.asarray(0, device=device))
    assert [each.item() for each in (before, total, after)] == [4, 5, 3]


@dataclasses.dataclass
class Momentum:
    m: FloatTensor
    first: bool = True
    rates: list = dataclasses.field(default_factory=lambda: [0.5])

    def step(self, g):
        if self.first:
            self.m[...] = g
            self.first = False
            self.rates.append(0.5)
        else:
            self.m[...] = self.m * self.rates[1] + g
        return self.m * 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("given", [False, True], ids=["captured", "argument"])
def test_a_first_step_that_clears_its_flag_is_not_repeated(given):
    state = Momentum(m := tensor(0))
    step, runs = counted(Momentum.step if given else state.step)
    assert [step(*[state][:given], tensor(1)).item() for _ in range(4)] == [1, 1.5, 1.75, 1.875]
    assert (len(runs), state.first, state.rates, state.m is m) == (2, False, [0.5, 0.5], True)


def test_a_captured_tensor_that_gains_a_gradient_is_noticed():
    cell, x = Cell(), tensor(2)
    cell.h += 1
    f = ext.jit(lambda x: x * cell.h)
    assert [f(x).item() for _ in range(2)] == [2, 2]

    def loss(w):
        cell.h *= w
        return ext.sum(f(x) + w)

    assert [each.item() for each in ext.value_and_grad(loss)(tensor(3))] == [9, 3]


class Named:
    def __init__(self, gain):
        self.gain = gain

    def __eq__(self, other):
        return isinstance(other, Named)

    def __hash__(self):
        return 0


@pytest.mark.parametrize("make", [Named, lambda gain: types.SimpleNamespace(gain=gain)], ids=["equal", "unhashable"])
def test_an_argument_object_counts_by_its_attributes(make):
    scale, x = ext.jit(lambda x, config: x * config.gain), tensor(1)
    first, second = make(gain=2), make(gain=3)
    assert [scale(x, each).item() for each in (first, first, second, second)] == [2, 2, 3, 3]
    first.gain = 4
    assert scale(x, first).item() == 4


@pytest.mark.parametrize("base", [list, dict])
def test_a_container_argument_counts_by_its_attributes_too(base):
    layers = type("Layers", (base,), {"gain": 1})()
    scale = ext.jit(lambda x, layers: x * layers.gain)
    for gain in (1, 2, 3):
        assert [scale(tensor(1), layers).item() for _ in range(2)] == [gain] * 2
        layers.gain = gain + 1


class Holder(Model):
    def __init__(self):
        super().__init__()
        self.fast, self.bound, self.plain = ext.jit(self.forward), self.apply, halve

    def forward(self, x):
        return x * self.w


@ext.jit
def halve(x):
    return x / 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_traces_its_own_tensors(clone):
    def results(model):
        return [each(tensor(4)).item() for each in (model.fast, model.bound, model.apply, model.plain) * 2]

    model = Holder()
    assert results(model) == [4, 4, 4, 2] * 2
    other = clone(model)
    other.w *= 3
    assert (results(other), results(model)) == ([12, 12, 12, 2] * 2, [4, 4, 4, 2] * 2)


@pytest.mark.parametrize("window", [None, np.hamming(6), tensor(*np.hamming(8))], ids=["hann", "host", "tensor"])
def test_istft_is_replayed(window):
    back, runs = counted(lambda x: ext.fft.istft(ext.fft.stft(x, 8, window=window) * 2, 8, window=window))
    for seed in range(4):
        x = np.random.default_rng(seed).standard_normal(32, np.float32)
        assert_close(back(ext.asarray(x)), 2 * x, atol=1e-5)
    assert len(runs) <= 2


def test_a_replay_of_istft_refuses_a_window_with_gaps():
    spectra, inverse = ext.fft.stft(ext.ones(32), 8), ext.jit(ext.fft.istft)
    for _ in range(3):
        inverse(spectra, 8, window=ext.ones(8))
    with pytest.raises(errors.InvalidArgument, match="in no frame"):
        inverse(spectra, 8, window=tensor(1, 0, 0, 0, 0, 0, 0, 0))


@pytest.mark.parametrize(
    ("key", "shape"),
    [
        (lambda x: x > 0, ()),
        (lambda x: x[:, 0, 0] > 0, (3, 4)),
        (lambda x: (slice(None), x[0, :, 0] > 0), (4,)),
        (lambda x: (..., x[0] > 0), ()),
        (lambda x: (1, slice(1, 3), x[0, 0] > 0), ()),
        (lambda x: (x[:, 0, 0] > 0, ..., 2), ()),
        (lambda x: [True, False], (1, 3, 4)),
        (lambda x: (..., np.array([True, False, True, True])), (3,)),
    ],
)
def test_a_write_through_a_mask_reads_nothing_back(key, shape):
    put = ext.jit(lambda x, value: x.__setitem__(key(x), value))
    for seed in range(3):
        rng = np.random.default_rng(seed)
        data, value = rng.standard_normal((2, 3, 4), np.float32), rng.standard_normal(shape, np.float32)
        put(x := ext.asarray(data, copy=True), ext.asarray(value))
        data[key(data)] = value
        assert x.numpy().tolist() == data.tolist()


def test_a_checked_call_makes_each_write_once():
    data, w, seen = ext.arange(16.0), ext.ones((4, 4)), tensor(0)

    @ext.jit(check=True)
    def step(x, alias):
        x += 1
        seen[...] += 1
        return {"y": ext.nn.softmax(alias @ w) * seen, "label": "y"}

    for n in range(4):
        x = data[4 * n : 4 * n + 4]
        assert_close(step(x, x[::-1])["y"], np.full(4, (n + 1) / 4))
    assert_close(data, np.arange(16) + 1)
    assert seen.item() == 4


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x, total, k: {"y": x * ext.asarray([1.0, k])}, r"the result\['y'\]\[1\] is 1.0 in the replay, and 2.0"),
        (lambda x, total, k: x.__imul__(k).ndim, r"x\[0\] is 1.0 in the replay, and 2.0"),
        (lambda x, total, k: total.__iadd__(k).ndim, r"total\[0\] is 3.0 in the replay, and 4.0"),
        (lambda x, total, k: x[:k], r"the result is float32\[1\] in the replay, and float32\[2\]"),
        (lambda x, total, k: 1 // (2 - k), "raises ZeroDivisionError"),
    ],
)
def test_a_check_reports_the_first_difference(use, message):
    total, setting = tensor(0), type("Setting", (), {"k": 1})

    def f(x):
        # What `ext` itself holds is not watched, so this is hidden from the guards.
        return use(x, total, hidden.detail.k)

    hidden = errors.ExtError()
    hidden.detail = setting
    checked = ext.jit(f, check=True)
    for _ in range(2):
        checked(tensor(1, 1))
    setting.k = 2
    with pytest.raises(errors.TracingError, match=message):
        checked(tensor(1, 1))


def test_a_trace_puts_off_full_collections_and_restores_them_after_an_error():
    usual = gc.get_threshold()

    def failing(x):
        raise KeyError(gc.get_threshold())

    with pytest.raises(KeyError) as caught:
        ext.jit(failing)(ext.ones(3))
    assert caught.value.args[0] != usual == gc.get_threshold()

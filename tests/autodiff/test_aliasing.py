"""Views, detached aliases, copies and writes in place, against PyTorch."""

import copy
import pickle
import random
import weakref

import numpy as np
import pytest
import torch

import ext
from ext import FloatTensor
from ext.errors import NoGradient, OutOfBounds, TrackingMismatch


def operand(x):
    """A write that has no gradient does not preserve what a rule has kept, so constants are copied."""
    return x if x.tracked else ext.asarray(x, copy=True)


class Program:
    """Random steps, each made on our tensors and on PyTorch's.

    PyTorch refuses to overwrite what it keeps and leaves overlapping writes open, so its operands are cloned.
    """

    def __init__(self, seed, device):
        self.rng, self.device, self.log = random.Random(seed), device, []
        data = np.random.default_rng(seed).uniform(-1, 1, (2, 3, 4))
        self.leaves = [ext.asarray(each, device=device).track(("none", "balanced")[seed % 2]) for each in data]
        self.theirs = [torch.tensor(each, requires_grad=True) for each in data]
        self.pool = [(ours * 1, theirs * 1) for ours, theirs in zip(self.leaves, self.theirs)]
        self.pool.append((ext.ones((3, 4), dtype=ext.float64, device=device), torch.ones(3, 4, dtype=torch.float64)))
        self.unwritable = set()

    def key(self, shape, fancy):
        rng = self.rng
        key = [
            rng.choice([rng.randrange(n), slice(None), slice(rng.randrange(n), None, rng.choice([1, 2]))])
            for n in shape
        ]
        if fancy and shape:
            key = [slice(None) if isinstance(item, int) else item for item in key]
            for axis in rng.sample(range(len(shape)), rng.randint(1, len(shape))):
                key[axis] = [rng.randrange(shape[axis]) for _ in range(3)]
        return tuple(key)

    def value(self, shape):
        """Something in the pool that fits a shape: a view, a number, or a new result."""
        a, b = self.rng.choice(self.pool)
        if self.rng.random() < 0.15:
            return 0.5, torch.tensor(0.5, dtype=torch.float64)
        if a.ndim < len(shape) or any(n < m for n, m in zip(a.shape[::-1], shape[::-1])):
            key = (0,) * a.ndim
        else:
            key = (0,) * (a.ndim - len(shape)) + tuple(slice(-n, None) for n in shape)
        a, b = operand(a[key]), b[key].clone()
        return (a, b) if self.rng.random() < 0.5 else (ext.sin(a), b.sin())

    def step(self):
        rng = self.rng
        a, b = rng.choice(self.pool)
        kind = rng.choice(["slice", "slice", "turn", "flat", "detach", "spread", "new", "take", *["set", "update"] * 3])
        self.log.append((kind, a.shape))
        if kind in ("slice", "take"):
            key = self.key(a.shape, kind == "take")
            made = a[key], b[key]
        elif kind == "turn" and a.ndim == 2:
            made = a.T, b.T
        elif kind == "flat" and b.is_contiguous():
            made = ext.reshape(a, -1), b.view(-1)
        elif kind == "detach":
            made = a.detach(), b.detach()
        elif kind == "spread" and a.ndim < 2:
            made = ext.broadcast_to(a, (2, *a.shape)), b.expand(2, *a.shape)
        elif kind == "new":
            ours, theirs = self.value(a.shape)
            made = ext.tanh(operand(a) * ours), (b.clone() * theirs).tanh().clone()
        else:
            return None if id(a) in self.unwritable else self.write(a, b, kind)
        if kind in ("detach", "spread") or id(a) in self.unwritable:
            self.unwritable.add(id(made[0]))
        return self.pool.append(made)

    def write(self, a, b, kind):
        key = self.key(a.shape, self.rng.random() < 0.4)
        ours, theirs = self.value(tuple(b[key].shape))
        if kind == "set":
            a[key] = ours
        elif self.rng.random() < 0.5:
            a[key] *= ours
            theirs = b[key].clone() * theirs
        else:
            a[key] += ours
            theirs = b[key] + theirs
        # NumPy says which value lands where, since PyTorch leaves repeated indices open.
        sources, values = np.full(a.shape, -1), theirs.expand(b[key].shape).reshape(-1)
        sources[key] = np.arange(len(values)).reshape(b[key].shape)
        sources = torch.from_numpy(sources)
        b.copy_(torch.where(sources < 0, b, values[sources]))

    def check(self):
        for a, b in self.pool:
            np.testing.assert_allclose(a.numpy(), b.detach().numpy(), atol=1e-12, err_msg=str(self.log))
        ours = sum(ext.sum(ext.sin(a + n)) for n, (a, _) in enumerate(self.pool))
        theirs = sum((b + n).sin().sum() for n, (_, b) in enumerate(self.pool))
        for tracked in (False, True, False):  # the first derivative twice, and then the second
            found = ext.gradients(ours, tracked=tracked)
            found = [found.get(leaf, leaf * 0) for leaf in self.leaves]
            expected = torch.autograd.grad(theirs, self.theirs, create_graph=True, materialize_grads=True)
            for a, b in zip(found, expected):
                np.testing.assert_allclose(a.numpy(), b.detach().numpy(), atol=1e-9, err_msg=str(self.log))
            if tracked:
                ours = sum(ext.sum(a * leaf) for a, leaf in zip(found, self.leaves))
                theirs = sum((b * leaf).sum() for b, leaf in zip(expected, self.theirs))


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_programs_have_pytorchs_values_and_first_and_second_derivatives(first):
    for seed in range(first, first + 10):
        program = Program(seed, "ndarray")
        for _ in range(14):
            program.step()
        program.check()


def slope(f, *values, device=None):
    return ext.grad(lambda w: ext.sum(f(w)))(ext.asarray(values, device=device)).numpy().tolist()


def test_an_item_is_assigned_from_itself_and_from_what_a_rule_keeps(device):
    def f(w):
        y = ext.exp(w * 0) * w
        y[0] = y[0] * 2
        y[1] *= y[0]
        y[2] = y[2].detach()
        return y

    assert slope(f, 3.0, 5.0, 7.0, device=device) == [12, 6, 0]


def test_a_detached_alias_follows_the_values_and_never_the_gradient():
    w = ext.asarray([2.0]).track()
    for y in (w * 0, ext.zeros(1)):
        before = y.detach()
        y += w
        assert (before.item(), before.tracked, ext.gradients(y * before)[w].item()) == (2, False, 2)


def test_views_of_a_constant_are_tracked_with_it():
    def f(w):
        out = ext.zeros((2, 2))
        first, column = out[0], out.T[1]
        for row in out:
            row += w
        out[1][1] = w[0] * w[0]
        return first + 10 * column

    assert slope(f, 3.0, 5.0) == [61, 11]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda w: copy.deepcopy({"w": [w]})["w"][0]])
def test_a_copy_of_an_argument_has_a_gradient(duplicate):
    first, x = ext.grad(lambda w: w * duplicate(w)), ext.asarray(4.0)
    assert (first(x).item(), ext.grad(first)(x).item()) == (8, 2)


def test_a_pickle_of_an_argument_is_refused():
    with pytest.raises(NoGradient, match="pickle"):
        slope(lambda w: w * pickle.loads(pickle.dumps(w)), 4.0)


@ext.extension(autodiff=True, views=True)
class Reversal:
    @staticmethod
    def of(x: FloatTensor) -> FloatTensor:
        return x[...]


ext.backward(Reversal.of)(lambda grad: {"x": -grad})


def test_an_alias_with_a_history_of_its_own_is_refused_after_a_write():
    w = ext.ones(2).track()
    y = w * 1
    reversed_y, leaf = Reversal.of(y), y.track()
    reversed_y *= 3
    assert ext.gradients(ext.sum(reversed_y))[w].numpy().tolist() == [-3, -3]
    for stale in (y, leaf):
        with pytest.raises(NoGradient, match="history of its own"):
            stale + 1


def test_a_jitted_function_records_its_write_to_a_captured_tensor_at_every_call():
    w = ext.asarray([2.0]).track()
    y = w * 1

    @ext.jit
    def add():
        view = y[:1]
        view += w

    add()
    add()
    assert (y.item(), ext.gradients(y)[w].item()) == (6, 3)


def test_a_refused_write_changes_nothing():
    data = ext.asarray([1.0, 2.0])
    w = data.track()
    y = w * w
    square = y * y
    refused = [
        (w[1:], 0, 9.0, NoGradient),
        (data, 0, y[1], NoGradient),
        (y.detach(), 0, w[1], NoGradient),
        (y, [0, 2], w[1], OutOfBounds),
        (y, 0, ext.ones(()).track("balanced"), TrackingMismatch),
    ]
    for target, key, value, error in refused:
        with pytest.raises(error):
            target[key] = value
    for caller in (ext.grad, ext.jit):
        with pytest.raises(NoGradient, match="argument of"):
            caller(lambda v: v.__iadd__(w))(y if caller is ext.grad else ext.ones(2))
    assert (data.numpy().tolist(), y.numpy().tolist()) == ([1, 2], [1, 4])
    assert ext.gradients(ext.sum(square))[w].numpy().tolist() == [4, 32]


def test_a_pullback_is_of_the_result_as_it_was_returned():
    w = ext.asarray([2.0]).track()
    result, pullback = ext.vjp(lambda x: x * w, ext.ones(1))
    result *= 5
    assert pullback(ext.ones(1))[0].item() == 2


@pytest.mark.parametrize("key", [np.s_[::-1, 1:], np.s_[:, ::2], np.s_[::-1, ::-1]])
def test_a_base_may_have_any_strides(key):
    def f(w, out):
        out[0] = w[1] * w[[2, 2]][0]
        out[[2, 1], :1] = out[0, 1:2] * w[:2, 1:2]
        return out * out

    data = np.random.default_rng(0).normal(size=(3, 4))
    found = ext.grad(lambda w: ext.sum(f(w, ext.asarray(data)[key].detach())))(ext.asarray(data)[key])
    expected = ext.grad(lambda w: ext.sum(f(w, ext.asarray(data[key]))))(ext.asarray(data[key]))
    np.testing.assert_allclose(found.numpy(), expected.numpy())


def test_a_detached_result_of_a_write_frees_its_graph():
    constant = ext.ones(2)
    y = ext.ones(2).track() * constant
    y += 1
    kept, alive = y.detach(), weakref.ref(constant)
    del y, constant
    assert alive() is None and kept.numpy().tolist() == [2, 2]

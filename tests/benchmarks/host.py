"""Dispatch, start-up and cpu kernels beside NumPy and PyTorch: `python tests/benchmarks/host.py [ROW...]`."""

import itertools
import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import torch
from harness import main, medians, report

import ext
from ext import FloatTensor
from ext import lang as kl

rng = np.random.default_rng(0)


@ext.extension("cpu", autodiff=True)
class Sum:
    @staticmethod
    def add(a: FloatTensor, b: FloatTensor) -> FloatTensor: ...


@ext.implements(Sum.add, "cpu")
def _(a, b):
    return np.add(a, b)


@ext.backward(Sum.add)
def _(grad):
    return {"a": grad, "b": grad}


@torch.library.custom_op("bench::add", mutates_args=())
def torch_add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.add(a, b)


torch_add.register_autograd(lambda context, grad: (grad, grad))


def dispatch():
    data = rng.standard_normal((2, 8), np.float32)
    for tracked, target in ((False, 6), (True, 3)):
        ours = [ext.asarray(row, device="cpu") for row in data]
        ours = [each.track() for each in ours] if tracked else ours
        theirs = [torch.tensor(row, requires_grad=tracked) for row in data]
        np.testing.assert_array_equal(Sum.add(*ours).numpy(), torch_add(*theirs).detach())
        times = medians(partial(Sum.add, *ours), partial(torch_add, *theirs), calls=2000, repeats=51)
        report("`numpy.add` op on 8 floats" + ", tracked" * tracked, times[0], "`custom_op`", times[1], target)


FIRST_KERNEL = """
import ext
from ext import lang as kl

@kl.kernel
def double(x: kl.InOut):
    x[kl.global_id()] *= 2

x = ext.asarray([1.0, 2.0], device="cpu")
double.launch(x, threads=2)
assert x.numpy().tolist() == [2, 4]
"""


def startup():
    """Whole processes, less one that does nothing."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "EXT_CACHE_DIR": folder}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        programs = ("pass", "import ext", "import numpy", FIRST_KERNEL, "import torch")
        # Leaving at once keeps each library's shutdown out of its figure.
        commands = ([sys.executable, "-c", f"{text}\nimport os; os._exit(0)"] for text in programs)
        idle, *times = medians(
            *(partial(subprocess.run, each, env=environment, check=True) for each in commands), repeats=11
        )
    ours, numpy, first, peer = (each - idle for each in times)
    report("`import ext`", ours, "`import numpy`", numpy, 1 / 2)
    report("import, then a cached cpu kernel's result", first, "`import torch`", peer, 3)


@kl.elementwise
def gelu_op(x):
    return 0.5 * x * (1 + kl.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def gelu_numpy(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def rotating(function, inputs):
    """Calls on each input in turn: together they are larger than the cache."""
    turns = itertools.cycle(inputs)
    return lambda: function(next(turns))


def gelu():
    data = rng.standard_normal((4, 8 << 20), np.float32)
    ours = [ext.asarray(each, device="cpu") for each in data]
    np.testing.assert_allclose(gelu_op(ours[0]).numpy(), gelu_numpy(data[0]), atol=2e-6)
    times = medians(rotating(gelu_op, ours), rotating(gelu_numpy, data), calls=4)
    report("cpu: tanh-GELU, 8M f32", times[0], "NumPy", times[1], 6)


def softmax():
    data = rng.standard_normal((4, 4096, 2048), np.float32)
    ours, theirs = [ext.asarray(each, device="cpu") for each in data], torch.from_numpy(data)
    torch.set_num_threads(ours[0].device.properties.compute_units)
    peer = partial(torch.softmax, dim=-1)
    np.testing.assert_allclose(ext.nn.softmax(ours[0]).numpy(), peer(theirs[0]), rtol=1e-5)
    times = medians(rotating(ext.nn.softmax, ours), rotating(peer, theirs), calls=8)
    report("cpu: softmax 4096x2048 f32", times[0], "`torch.softmax`", times[1], 2)


def small_ops():
    """The host's time for ops of one launch, on the best of `cpu` and `cuda`."""
    where = "cuda" if torch.cuda.is_available() else "cpu"
    data, index = rng.standard_normal((8, 64), np.float32), np.arange(4)
    x, i = (ext.asarray(each, device=where) for each in (data, index))
    y, j = (torch.from_numpy(each).to(where) for each in (data, index))
    pairs = {
        "add": (lambda: ext.add(x, x), lambda: torch.add(y, y)),
        "sum": (lambda: ext.sum(x, axis=1), lambda: torch.sum(y, 1)),
        "argmax": (lambda: ext.argmax(x, axis=1), lambda: torch.argmax(y, 1)),
        "softmax": (lambda: ext.nn.softmax(x), lambda: torch.softmax(y, -1)),
        "x[indices]": (lambda: x[i], lambda: y[j]),
        "zeros_like": (lambda: ext.zeros_like(x), lambda: torch.zeros_like(y)),
        "x @ v": (lambda v=x[0]: x @ v, lambda v=y[0]: y @ v),
        "rfft": (lambda: ext.fft.rfft(x), lambda: torch.fft.rfft(y)),
    }
    for name, pair in pairs.items():
        mine, peer = medians(*pair, calls=200, sync=x.device.synchronize)
        report(f"{where}: `{name}` on 512 floats", mine, "PyTorch", peer, 1 / (3 if where == "cpu" else 1.5))


if __name__ == "__main__":
    main([dispatch, small_ops, startup, gelu, softmax])

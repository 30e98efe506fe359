"""Ops that keep values for their backward pass, each beside the same formula for any array library."""

import collections
import itertools

import ext
from ext import FloatTensor
from ext import lang as kl

#: How often each function has run on data.
RUNS = collections.Counter()
TABLE = {}
_serials = itertools.count(1)


def note(name, x):
    RUNS[name] += x.device.backend != "meta"


@ext.op
def normalise(x: FloatTensor, w: FloatTensor, eps: float = 0.1) -> FloatTensor:
    note("body", x)
    return x * w / ext.sqrt(ext.mean(x * x, axis=-1, keepdims=True) + eps)


@ext.forward(normalise)
def _(x, w, eps):
    note("rule", x)
    scale = 1 / ext.sqrt(ext.mean(x * x, axis=-1, keepdims=True) + eps)
    unit = x * scale
    return unit * w, {"unit": unit.mT, "scale": scale, "width": x.shape[-1]}


@ext.backward(normalise)
def _(grad, saved, w):
    unit, weighted = saved["unit"].mT, grad * w
    along = ext.sum(weighted * unit, axis=-1, keepdims=True) / saved["width"]
    return {"x": (weighted - unit * along) * saved["scale"], "w": grad * unit}


def normalised(xp, x, w, eps=0.1):
    return x * w / xp.sqrt((x * x).mean(-1)[..., None] + eps)


@ext.op
def layered(x: FloatTensor, w: FloatTensor, rows: ext.IntTensor) -> FloatTensor:
    """It has no rule of its own. Its graph holds a view of an argument, a temporary, an index and the result."""
    y = normalise(x, w)
    y[rows] = y[rows] * x[1:3]
    return ext.exp(y)


@kl.elementwise
def swish(x, beta):
    return x / (1 + kl.exp(-beta * x))


@kl.block
def _unit_rows(x: kl.In, w: kl.In, out: kl.Out, eps: float):
    for m in kl.grid(kl.tiles(x.shape[0])):
        row = x[m, :]
        out[m, :] = row * w[:] / kl.sqrt((row * row).sum(axis=1)[:, None] / x.shape[1] + eps)


@ext.op
def derived(x: FloatTensor, w: FloatTensor, eps: float = 0.1) -> FloatTensor:
    """`normalise` as a forward kernel alone."""


@ext.implements(derived, ext.KERNELS)
def _(x, w, eps):
    note("kernel", x)
    _unit_rows.launch(x, w, out := ext.empty_like(x), eps)
    return out


@ext.op
def captures(x: FloatTensor) -> FloatTensor:
    return ext.sin(x) * TABLE["weight"]


ext.shapes(captures)(lambda x: x)


@ext.op
def picky(x: FloatTensor) -> FloatTensor:
    return ext.sin(x)


@ext.forward(picky)
def _(x):
    """It saves other shapes on `meta` than on data."""
    return ext.sin(x), ext.cos(x if x.device.backend == "meta" else ext.reshape(x, -1))


@ext.backward(picky)
def _(grad, saved):
    return {"x": grad * ext.reshape(saved, grad.shape)}


@ext.op
def impure(x: FloatTensor) -> FloatTensor:
    return x * 1


@ext.forward(impure)
def _(x):
    return x * (factor := next(_serials)), factor


@ext.backward(impure)
def _(grad, saved):
    return {"x": grad * saved}

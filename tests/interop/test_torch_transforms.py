"""`to_torch` under PyTorch's transforms, against the same formulas in PyTorch. With a GPU they also run there."""

import copy
import functools
import pickle
import sys
import weakref
from pathlib import Path

import pytest
import torch
from interop.saving_ops import RUNS, TABLE, captures, derived, impure, layered, normalise, normalised, picky, swish
from support import run
from torch import func
from torch.testing import assert_close

import ext
from ext import errors
from ext.interop import to_torch

torch.manual_seed(0)
formula = functools.partial(normalised, torch)


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def draw(request, monkeypatch):
    monkeypatch.setenv("EXT_DEVICE", "ndarray")  # so that nothing is compiled for the host's tensors

    def drawn(*shapes, **options):
        return [torch.randn(shape, dtype=torch.float64, device=request.param, **options) for shape in shapes]

    return drawn


def compiled(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def total(f):
    return lambda *args: f(*args).sin().sum()


def pushed(f):
    return lambda x, w: func.jvp(f, (x, w), (x * x, w.cos()))[1]


TRANSFORMS = {
    "jvp": pushed,
    "vmap": lambda f: lambda x, w: torch.vmap(f, (2, None), 1)(torch.stack([x, x * x], 2), w),
    "vmap of grad": lambda f: lambda x, w: torch.vmap(func.grad(total(f), (0, 1)), (None, 0))(x, x),
    "grad of vmap": lambda f: func.grad(total(lambda x, w: torch.vmap(f, (None, 0))(x, x * w)), (0, 1)),
    "jacrev": lambda f: func.jacrev(f, 1),
    "hessian": lambda f: func.hessian(total(f)),
    "grad of grad": lambda f: func.grad(total(func.grad(total(f))), (0, 1)),
    "grad of jvp": lambda f: func.grad(total(pushed(f)), (0, 1)),
    "jvp of jvp": lambda f: pushed(pushed(f)),
    "functionalize": lambda f: func.grad(total(func.functionalize(lambda x, w: f((x * 1).add_(w), w)))),
    "vectorize": lambda f: lambda x, w: torch.autograd.functional.jacobian(f, (x, w), vectorize=True),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_give_what_they_give_for_the_formula(draw, name):
    x, w = draw((2, 3), 3)
    assert_close(*(TRANSFORMS[name](f)(x, w) for f in (to_torch(normalise), formula)))


@pytest.mark.parametrize("name", ["vmap of grad", "grad of vmap", "jvp"])
def test_transforms_can_be_compiled(draw, name):
    (x, w), f = draw((2, 3), 3), to_torch(normalise)
    assert_close(compiled(TRANSFORMS[name](lambda x, w: f(x, w)))(x, w), TRANSFORMS[name](formula)(x, w))


def test_second_derivatives_and_dual_tensors_pass_pytorchs_checks(draw):
    (x, w), f = draw((2, 3), 3, requires_grad=True), to_torch(normalise)
    for route in (f, lambda *args: f.op(*f.operands(*args))[0]):
        assert torch.autograd.gradcheck(route, (x, w), check_forward_ad=True, check_batched_grad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(route, (x, w), check_fwd_over_rev=True, fast_mode=True)
    values, _ = to_torch(ext.top_k)(x, 2)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (values, x.topk(2).values)))


@pytest.mark.parametrize("transform", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_the_forward_pass_runs_once_a_step(draw, transform):
    (w,), f = draw(3, requires_grad=True), to_torch(layered)
    rows, model = torch.tensor([2, 0], device=w.device), transform(lambda x: f(x, w, rows))
    for x in draw((4, 3), (4, 3), (6, 3), (7, 3), requires_grad=True):
        RUNS.clear()
        y = formula(x, w)
        results = model(x), y.index_put((rows,), y[rows] * x[1:3]).exp()
        assert_close(*((each, *torch.autograd.grad(each.sin().sum(), (x, w))) for each in results))
        assert +RUNS == {"rule": 1}


@pytest.mark.parametrize("transform", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_forward_kernel_alone_has_a_gradient_and_runs_once_a_step(draw, transform):
    (w,), model = draw(3, requires_grad=True), transform(to_torch(derived))
    for x in draw((4, 3), (4, 3), (6, 3), requires_grad=True):
        RUNS.clear()
        assert_close(*((y, *torch.autograd.grad(y.sin().sum(), (x, w))) for y in (model(x, w), formula(x, w))))
        assert +RUNS == {"kernel": 1}


def test_pytorch_owns_what_is_saved(draw):
    (x, w), f, packed = draw((3, 2), 3, requires_grad=True), to_torch(normalise), []

    def pack(tensor):
        packed.append(weakref.ref(kept := tensor.detach().contiguous().clone()))
        return kept

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept):
        y = f(x.T, w)
    assert len(packed) == 4
    assert_close(*(torch.autograd.grad(each.sin().sum(), (x, w)) for each in (y, formula(x.T, w))))
    assert not any(each() is not None for each in packed)
    y = to_torch(ext.nn.softmax)(x)
    y += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_what_cannot_be_carried_to_the_backward_pass_is_recomputed_or_refused(draw):
    (x,), (f, g, h) = draw((2, 3), requires_grad=True), map(to_torch, (picky, captures, impure))
    TABLE["weight"] = ext.from_dlpack(x.detach() * 2)
    for transform in (compiled, lambda model: model):
        y = transform(lambda v: f(v) + g(v))(x)
        assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], x.cos() * (1 + 2 * x))
    TABLE["weight"] += 1
    with pytest.raises(errors.Overwritten):
        y.sum().backward()
    first, model = h(x), compiled(h)
    for y in (each() for each in (lambda: h(x), lambda: first, lambda: model(x), lambda: model(x))):
        assert_close(torch.autograd.grad(y.sum(), x)[0] * x, y)
    model(x)
    with pytest.raises(errors.Unsupported, match="changes from call to call"):
        model(x)


def test_autocast_gives_the_same_dtype_eager_and_compiled(draw):
    @ext.op
    def gram(x: ext.FloatTensor) -> ext.FloatTensor:
        if x.device.backend == "meta":
            return x @ x.mT
        return ext.from_dlpack(torch.from_dlpack(x) @ torch.from_dlpack(x).T)

    x, f = draw((2, 3))[0].float(), to_torch(gram)
    for dtype in (torch.float32, torch.bfloat16):
        with torch.autocast(x.device.type, torch.bfloat16):
            found = f(x), compiled(f)(x)
        assert_close(found, (x.to(dtype) @ x.to(dtype).T,) * 2)
        if dtype is torch.float32:
            torch.library.register_autocast(f.op, x.device.type, torch.bfloat16)


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.beta, self.functions = torch.nn.Parameter(torch.ones(3)), [to_torch(swish), to_torch(ext.negative)]

    def forward(self, x):
        return self.functions[1](self.functions[0](x, self.beta))


def test_a_module_that_holds_the_function_can_be_pickled():
    model, x = Gated(), torch.randn(2, 3)
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_close(other(x), -torch.nn.functional.silu(x))
    for op in (ext.nn.linear, ext.linalg.cholesky, ext.sum, ext.quant.dequantize):
        assert pickle.loads(pickle.dumps(to_torch(op))) is to_torch(op)


LOAD = """
import sys, torch, ext
from interop import saving_ops
ext.interop.to_torch(saving_ops.swish), ext.interop.to_torch(ext.negative)
x = torch.randn(5, 3, requires_grad=True)
results = torch.export.load(sys.argv[1]).module()(x), -torch.nn.functional.silu(x)
torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in results))
"""


@pytest.mark.slow
def test_an_exported_program_runs_in_another_process(tmp_path):
    program = torch.export.export(Gated(), (torch.randn(2, 3),), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.export.save(program, tmp_path / "model.pt2")
    run(sys.executable, "-c", LOAD, tmp_path / "model.pt2", cwd=Path(__file__).parents[1])

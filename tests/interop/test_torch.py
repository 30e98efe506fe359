"""`to_torch`: eager, with autograd and compiled. On a machine with a GPU each test also runs there."""

import numpy as np
import pytest
import torch
from interop.saving_ops import swish

import ext
from ext import FloatTensor, IntTensor, errors
from ext.interop import to_torch

torch.manual_seed(0)


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def place(request):
    return request.param


@ext.struct
class Affine:
    weight: FloatTensor
    bias: FloatTensor | None
    gain: float


@ext.struct
class Summary:
    total: FloatTensor
    best: IntTensor


@ext.extension(autodiff=True)
class Ops:
    @staticmethod
    def dense_relu(x: FloatTensor, w: FloatTensor) -> FloatTensor:
        CALLS.append(x)
        return ext.maximum(x @ w, 0)

    @staticmethod
    def summarise(x: FloatTensor, layer: Affine, *, axis: int = 0) -> Summary:
        y = x @ layer.weight * layer.gain + (0 if layer.bias is None else layer.bias)
        return Summary(ext.sum(y * y, axis=axis), ext.argmax(y, axis=axis))

    @staticmethod
    def reshaped(x: FloatTensor) -> tuple[FloatTensor, FloatTensor, FloatTensor]:
        return ext.concat([x, x], axis=None)[1:], x[::2, ::-1], x[:5]

    @staticmethod
    def accumulate(total: ext.Mut[FloatTensor], x: FloatTensor) -> None:
        total += x


CALLS = []


@ext.backward(Ops.dense_relu)
def _(grad, out, x, w):
    g = ext.where(out > 0, grad, 0)
    return {"x": g @ w.mT, "w": x.mT @ g}


def doubles(place, *shapes):
    return [torch.randn(shape, dtype=torch.float64, device=place, requires_grad=True) for shape in shapes]


def test_an_op_sees_pytorchs_own_memory_and_its_rule_needs_no_second_forward_pass(place):
    x, w = doubles(place, (7, 3), (4, 3))
    CALLS.clear()
    found = to_torch(Ops.dense_relu)(x[1:], w.T)
    found.sum().backward()
    (seen,) = CALLS
    assert torch.from_dlpack(seen).data_ptr() == x[1:].data_ptr()
    torch.testing.assert_close(found, (x[1:] @ w.T).relu())


def test_gradcheck_and_opcheck_pass(place):
    x, w, b = doubles(place, (5, 3), (3, 4), (4,))
    z = torch.randn(2, 3, dtype=torch.complex128, device=place, requires_grad=True)
    summarise = to_torch(Ops.summarise)
    assert torch.autograd.gradcheck(to_torch(Ops.dense_relu), (x, w))
    assert torch.autograd.gradcheck(to_torch(swish), (w, b))
    assert torch.autograd.gradcheck(lambda v: to_torch(ext.multiply)(v.conj(), v * v), (z,))
    assert torch.autograd.gradcheck(
        lambda *given: summarise(given[0], Affine(*given[1:], 0.5), axis=1).total, (x, w, b)
    )
    for op, args in (
        (Ops.dense_relu, (x, w)),
        (Ops.summarise, (x, Affine(w, None, 2.0))),
        (Ops.accumulate, (x.detach().clone(), x.detach())),
    ):
        assert set(torch.library.opcheck(to_torch(op).op, to_torch(op).operands(*args)).values()) == {"SUCCESS"}


def compiled(function, graphs, **options):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.slow
def test_twenty_lengths_share_two_graphs_with_structs_and_quantized_weights(place):
    q = ext.quant.quantize(ext.from_dlpack(torch.randn(6, 32, device=place)), "int4")
    dense, w = torch.from_dlpack(ext.quant.dequantize(q)), torch.randn(6, 4, device=place, requires_grad=True)
    linear, summarise, graphs = to_torch(ext.nn.linear), to_torch(Ops.summarise), []
    model = compiled(lambda x: summarise(linear(x, q), Affine(w, None, 0.5), axis=1).total + x[:, 0], graphs)
    for n in range(2, 22):
        x = torch.randn(n, 32, device=place, requires_grad=True)
        found, expected = model(x), (x @ dense.T @ w * 0.5).square().sum(1) + x[:, 0]
        gradients = (torch.autograd.grad(each.sum(), (x, w)) for each in (found, expected))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-2)
    assert len(graphs) == 2


def test_traced_shapes_follow_formulas_or_wait_for_run_time(place):
    reshaped, graphs = to_torch(Ops.reshaped), []
    model = compiled(lambda x: [(part.shape[0], part * 2) for part in reshaped(x)], graphs, dynamic=True)
    for n in (4, 3, 9, 12):
        x = torch.randn(n, 7, device=place)
        for (length, found), expected in zip(model(x), (x.flatten().repeat(2)[1:], x[::2].flip(1), x[:5])):
            assert length == len(expected)
            torch.testing.assert_close(found, expected * 2)
    assert len(graphs) == 1


def test_the_default_compiler_calls_the_op_between_its_own_kernels(place):
    torch._dynamo.reset()
    activation, x = to_torch(swish), torch.randn(3, 5, device=place)
    torch.testing.assert_close(
        torch.compile(lambda v: activation(v.T, 1.0), fullgraph=True)(x), torch.nn.functional.silu(x.T)
    )


def test_a_write_reaches_the_tensor_and_autograd_notices(place):
    accumulate, (w,) = to_torch(Ops.accumulate), doubles(place, (4,))
    total = torch.arange(5.0, dtype=torch.float64, device=place)
    product = w * total[1:]
    assert accumulate(total[1:], total[:-1]) is None and total.tolist() == [0, 1, 3, 5, 7]
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        product.sum().backward()
    with pytest.raises(errors.NoGradient):
        accumulate(total[1:], w)


def test_results_alias_nothing_and_keep_every_dtype(place):
    for dtype in (torch.bfloat16, torch.float8_e5m2, torch.bool, torch.int64, torch.complex64):
        x = torch.arange(6, device=place).reshape(2, 3).to(dtype)
        found = to_torch(ext.matrix_transpose)(x)
        assert found.dtype is dtype and found.is_contiguous() and found.data_ptr() != x.data_ptr()
        assert found.tolist() == x.T.tolist()
    assert to_torch(ext.sum)(torch.ones(0, 2, device=place), axis=0, dtype=torch.float64).tolist() == [0, 0]
    large = torch.ones(1 << 20, device=place)
    assert to_torch(ext.add)(large, large).sum() == 1 << 21


def test_a_bad_index_is_raised_by_its_call(place):
    with pytest.raises(errors.OutOfBounds):
        to_torch(ext.take)(torch.ones(3, device=place), torch.tensor([3], device=place))


def test_arguments_and_gradients_whose_memory_is_not_their_value_are_resolved(place):
    z, (x,) = torch.tensor([1 + 5j, 2 - 7j], device=place), doubles(place, (2,))
    assert to_torch(ext.add)(z.conj(), z.conj().imag).tolist() == [-4 - 5j, 9 + 7j]
    to_torch(Ops.accumulate)(z.conj().imag, z.real.clone())
    assert z.tolist() == [1 + 4j, 2 - 9j]
    assert torch.autograd.grad(to_torch(ext.square)(x).sgn().sum(), x)[0].tolist() == [0, 0]


def test_another_device_needs_copy(place):
    x = torch.randn(4, device=place, requires_grad=True)
    with pytest.raises(errors.NotShareable, match="copy=True"):
        to_torch(swish, device="meta")(x, 1.0)
    from support import required_device

    found = to_torch(swish, copy=True, device=required_device("vulkan"))(x, 1.0)
    expected = torch.nn.functional.silu(x)
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found.sum(), x)], [expected, *torch.autograd.grad(expected.sum(), x)]
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_work_stays_in_order_on_a_side_stream_and_can_be_captured():
    matmul, side = to_torch(ext.matmul), torch.cuda.Stream()
    x = torch.zeros(256, 256, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        x += 1
        found = to_torch(swish)(matmul(x, x), 1.0) + 1
        shared = ext.from_dlpack(x * 2) + 1
        assert found.min().item() == 257
    np.testing.assert_array_equal(shared.numpy(), 3)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = to_torch(swish)(x, 1.0)
    x.fill_(100)
    graph.replay()
    assert captured.min().item() == 100


def test_an_op_that_is_given_a_torch_tensor_points_to_to_torch():
    with pytest.raises(errors.KindMismatch, match=r"got a torch array.*to_torch"):
        ext.nn.relu(torch.ones(2))

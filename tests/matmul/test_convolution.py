"""Convolutions and their gradients, against PyTorch."""

import numpy as np
import pytest
from blocks import simulated

import ext
from ext.errors import DTypeError, InvalidArgument, ShapeError
from ext.nn import convolution, correlation

torch = pytest.importorskip("torch")

CASES = {
    "3x3": ((2, 16, 9, 7), (24, 16, 3, 3), {"padding": 1}),
    "stem": ((2, 3, 13, 12), (8, 3, 5, 4), {"stride": 2, "padding": (2, 1)}),
    "1x1": ((2, 16, 5, 5), (9, 16, 1, 1), {}),
    "skipping": ((1, 8, 7, 6), (8, 8, 1, 1), {"stride": 2}),
    "dilated groups": ((2, 12, 29), (10, 6, 3), {"stride": 4, "dilation": 2, "padding": 7, "groups": 2}),
    "depthwise": ((2, 20, 6, 7), (20, 1, 3, 3), {"padding": "same", "groups": 20}),
    "multiplier": ((1, 5, 12), (10, 1, 4), {"stride": 2, "groups": 5}),
    "3-d, unbatched": ((4, 5, 4, 6), (3, 4, 2, 1, 3), {"padding": "same", "dilation": (1, 1, 2)}),
}


def check(device, dtype, x_shape, w_shape, options):
    rng, name = np.random.default_rng(0), f"conv{len(w_shape) - 2}d"
    arrays = [rng.integers(-2, 3, shape).astype("f8") for shape in (x_shape, w_shape, w_shape[:1])]
    theirs = [torch.tensor(each, requires_grad=True) for each in arrays]
    result = getattr(torch.nn.functional, name)(*theirs, **options)
    grad = rng.integers(-2, 3, result.shape).astype("f8")
    expected = [result, *torch.autograd.grad(result, theirs, torch.tensor(grad))]
    *ours, grad = (ext.asarray(each.astype(dtype), device=device) for each in (*arrays, grad))
    out, pull_back = ext.vjp(lambda *given: getattr(ext.nn, name)(*given, **options), *ours)
    for found, wanted in zip((out, *pull_back(grad)), expected, strict=True):
        np.testing.assert_array_equal(found.numpy(), wanted.detach().numpy().astype(dtype), strict=True)


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("target", ["ndarray", "hopper", *simulated.gpus()])
def test_values_and_gradients_are_pytorchs(target, case):
    check(simulated.device(target), "f" if target == "ndarray" else "e", *CASES[case])


@pytest.mark.parametrize(
    ("target", "case"), [("cpu", "3x3"), ("cpu", "stem"), ("cpu", "depthwise"), ("webgpu", "3x3"), ("opaque", "3x3")]
)
def test_other_devices(target, case):
    check(simulated.device(target), "e" if target == "opaque" else "f", *CASES[case])


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.slow
def test_drawn_strides_dilations_and_paddings(seed):
    draw, groups = np.random.default_rng(seed).integers, 1 + seed % 3
    taps, stride, dilation, padding = (tuple(draw(low, 4, 2).tolist()) for low in (1, 1, 1, 0))
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    channels, filters = draw(1, 5, 2)
    check(
        ext.device("ndarray"),
        "f",
        (2, groups * channels, *draw(7, 11, 2)),
        (groups * filters, channels, *taps),
        options,
    )


@pytest.mark.parametrize(
    ("dtype", "x_shape", "w_shape", "options"),
    [
        ("f", (2, 11, 5, 15), (11, 1, 3, 5), {"padding": 2, "groups": 11}),
        ("e", (1, 6, 40), (9, 2, 3), {"stride": 2, "dilation": 3, "padding": 4, "groups": 3}),
        ("d", (1, 2, 3, 4, 8), (2, 1, 2, 3, 2), {"groups": 2}),
        ("f", (1, 2, 40), (2, 1, 33), {"groups": 2}),
    ],
)
def test_depthwise_rows_on_a_cpu(dtype, x_shape, w_shape, options):
    check(ext.device("cpu"), dtype, x_shape, w_shape, options)


def test_the_route_for_backends_with_no_compiler_agrees():
    x, w = (ext.asarray(np.random.default_rng(0).integers(-2, 3, s).astype("f")) for s in ((2, 6, 11), (2, 4, 3, 3)))
    sweeps = convolution._sweeps((6, 3, 2, 2, -2))
    np.testing.assert_array_equal(
        convolution._by_taps(x, w, sweeps).numpy(), correlation.forward(x, w, None, sweeps).numpy()
    )


def test_second_derivatives_are_pytorchs():
    arrays = [np.random.default_rng(k).standard_normal(shape) for k, shape in enumerate(((1, 2, 7), (3, 2, 2)))]
    theirs = [torch.tensor(each, requires_grad=True) for each in arrays]
    first = torch.autograd.grad((torch.nn.functional.conv1d(*theirs, stride=2) ** 2).sum(), theirs, create_graph=True)
    expected = torch.autograd.grad(sum((each**2).sum() for each in first), theirs)
    inner = ext.grad(lambda given: ext.sum(ext.nn.conv1d(*given, stride=2) ** 2))
    outer = ext.grad(lambda given: sum(ext.sum(each**2) for each in inner(given)))
    for found, wanted in zip(outer([ext.asarray(each, device="ndarray") for each in arrays]), expected, strict=True):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-10)


def test_empty_axes_give_the_bias():
    out = ext.nn.conv1d(ext.ones((2, 0, 5)), ext.ones((3, 0, 2)), ext.full(3, 4.0))
    np.testing.assert_array_equal(out.numpy(), np.full((2, 3, 4), 4))
    assert ext.nn.conv1d(ext.ones((0, 1, 5)), ext.ones((3, 1, 2))).shape == (0, 3, 4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"w": ext.ones((4, 3, 3, 3))}, ShapeError, "in / groups"),
        ({"bias": ext.ones(3)}, ShapeError, r"bias \(3,\)"),
        ({"dilation": 3}, ShapeError, "smaller than w"),
        ({"stride": 0}, InvalidArgument, "stride=0"),
        ({"padding": (1, 1, 1)}, InvalidArgument, "or 2 of them"),
        ({"padding": "same", "stride": 2}, InvalidArgument, "stride of 1"),
        ({"groups": 0}, InvalidArgument, "groups=0"),
        ({"x": ext.ones((1, 2, 5, 5), dtype=ext.complex64)}, DTypeError, "complex64"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        ext.nn.conv2d(**{"x": ext.ones((1, 2, 5, 5)), "w": ext.ones((4, 2, 3, 3))} | change)

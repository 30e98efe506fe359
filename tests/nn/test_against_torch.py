"""Activations, padding, pooling, channel norms, dropout and AdamW, against PyTorch and NumPy."""

import math
import random

import numpy as np
import pytest
import torch
from support import required_device
from torch.nn import functional

import ext
from ext import nn
from ext.errors import InvalidArgument, KindMismatch, ShapeError

rng = np.random.default_rng(0)


def agree(ours, theirs, *arrays, device="ndarray"):
    """The values, both untracked and tracked, and the gradients."""
    leaves = [torch.tensor(each, requires_grad=True) for each in arrays]
    expected, tensors = theirs(*leaves), [ext.asarray(each, device=device) for each in arrays]
    weights = rng.standard_normal(expected.shape)
    out, pull_back = ext.vjp(ours, *tensors)
    grads = torch.autograd.grad(expected, leaves, torch.tensor(weights))
    found = (ours(*tensors), out, *pull_back(ext.asarray(weights, device=device)))
    for mine, peer in zip(found, (expected, expected, *grads), strict=True):
        np.testing.assert_allclose(mine.numpy(), peer.numpy(force=True), rtol=1e-9, atol=1e-11, strict=True)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *((getattr(nn, name), getattr(functional, name)) for name in ("relu", "gelu", "silu", "sigmoid")),
        (nn.erf, torch.erf),
        (lambda x: nn.gelu(x, "tanh"), lambda x: functional.gelu(x, approximate="tanh")),
    ],
)
def test_an_activation_is_pytorchs_and_keeps_a_small_float(ours, theirs):
    agree(ours, theirs, np.array([0, 1e-9, -0.5, 2, -7, 40, -800, 800, 1e30]), device="cpu")
    found = ours(ext.asarray([math.nan, -math.inf, math.inf], ext.bfloat16, device="ndarray"))
    assert found.dtype is ext.bfloat16
    np.testing.assert_array_equal(found.tolist()[:2], [math.nan, theirs(torch.tensor(-1e4))])


@pytest.mark.parametrize("dtype", [ext.float16, ext.bfloat16])
def test_a_gpus_gelu_of_small_floats_is_within_their_rounding(dtype):
    x = ext.asarray([*np.linspace(-12, 12, 385), -6e4, 6e4, 1e-4], dtype, device=required_device("vulkan"))
    out, pull_back = ext.vjp(lambda x: nn.gelu(x, "tanh"), x)
    leaf = torch.tensor(x.tolist(), dtype=torch.float64, requires_grad=True)
    (want := functional.gelu(leaf, approximate="tanh")).sum().backward()
    for found, expected in ((out, want), (*pull_back(ext.ones_like(out)), leaf.grad)):
        np.testing.assert_allclose(found.tolist(), expected.tolist(), rtol=ext.finfo(dtype).eps, atol=1e-7)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_padding_is_numpys(mode):
    x, options = rng.standard_normal((1, 2, 3)), {"constant_values": 2.5} if mode == "constant" else {}
    for widths in (0, 1, (2, 0), ((1, 2), (7, 0), (0, 9))):
        found = nn.pad(ext.asarray(x, device="ndarray"), widths, mode, **options)
        np.testing.assert_array_equal(found.numpy(), np.pad(x, widths, mode, **options), strict=True)
        tracked = nn.pad(ext.asarray(x, device="ndarray").track(), widths, mode, **options)
        np.testing.assert_array_equal(tracked.numpy(), found.numpy())


@pytest.mark.parametrize(("dtype", "value"), [("?", True), ("u8", 2**64 - 1), ("i1", -3), ("e", math.nan), ("F", 2j)])
def test_a_border_holds_its_value_exactly(dtype, value):
    x = np.zeros(2, dtype)
    found = nn.pad(ext.asarray(x, device="cpu"), 1, constant_values=value)
    np.testing.assert_array_equal(found.numpy(), np.array([value, 0, 0, value], dtype), strict=True)


def test_a_border_of_negative_zero_keeps_its_sign():
    found = nn.pad(ext.ones(2, device="cpu"), 1, constant_values=-0.0)
    assert np.signbit(found.numpy()).tolist() == [True, False, False, True]


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, c: nn.pad(x, 1, constant_values=5),
        lambda x, c: nn.pad(x, 1, "reflect"),
        lambda x, c: nn.gelu(nn.batch_norm(x, c, c, c, c) + x),
    ],
)
def test_jit_fuses_a_layer_with_its_neighbours(layer):
    x, c = ext.asarray(rng.standard_normal((2, 3, 4, 4)), device="cpu"), ext.ones(3, "float64", device="cpu")
    function = ext.jit(lambda x, c: nn.relu(layer(x, c) - 1))
    found = [function(x, c) for _ in range(2)][-1]
    assert ext.allclose(found, nn.relu(layer(x, c) - 1)) and function.explain().count("kernel on") == 1


@pytest.mark.parametrize("seed", range(24))
def test_pooling_is_pytorchs_with_ties(seed):
    draw, rank, name = random.Random(seed), 1 + seed % 3, "max" if seed % 2 else "avg"
    sizes = [draw.randint(1, 4) for _ in range(rank)]
    args = (
        sizes,
        draw.choice([None, 1, [draw.randint(1, 4) for _ in sizes]]),
        [draw.randint(0, n // 2) for n in sizes],
    )
    options = {"dilation": draw.randint(1, 2)} if name == "max" else {"count_include_pad": seed % 4 == 0}
    options["ceil_mode"] = draw.random() < 0.5
    x = rng.integers(-3, 0, (2, 2, *(draw.randint(7, 9) for _ in sizes))).astype(float)
    ours, theirs = (getattr(library, f"{name}_pool{rank}d") for library in (nn, functional))
    agree(lambda v: ours(v, *args, **options), lambda v: theirs(v, *args, **options), x)


def test_max_pooling_passes_nan_on(device):
    assert math.isnan(nn.max_pool1d(ext.asarray([[1, math.nan, 2]], device=device), 3).item())


@pytest.mark.parametrize("shape", [(5, 4), (2, 4, 3, 5)])
def test_batch_and_group_norm_are_pytorchs(shape):
    x, (w, b, mean, var) = rng.standard_normal(shape) + 100, rng.uniform(1, 2, (4, 4))
    agree(lambda *a: nn.group_norm(a[0], 2, *a[1:]), lambda *a: functional.group_norm(a[0], 2, *a[1:]), x, w, b)
    ours, theirs = [ext.asarray(v, device="ndarray") for v in (mean, var)], [torch.tensor(v) for v in (mean, var)]
    for training in (False, True):
        agree(
            lambda v, *a, t=training: nn.batch_norm(v, *ours, *a, training=t),
            lambda v, *a, t=training: functional.batch_norm(v, *theirs, *a, training=t),
            *(x, w, b),
        )
    functional.batch_norm(torch.tensor(x), *theirs, training=True)  # `agree` calls ours twice
    np.testing.assert_allclose(ext.stack(ours).numpy(), torch.stack(theirs).numpy())


def test_dropout_keeps_the_mean_and_masks_the_gradient():
    x, key = ext.ones(20_000), ext.random.key(0)
    out = nn.dropout(x, 0.25, key)
    assert ext.unique_values(out).tolist() == pytest.approx([0, 4 / 3]) and abs(out.mean() - 1) < 0.02
    assert ext.all(ext.grad(lambda v: nn.dropout(v, 0.25, key).sum())(x) == out)
    assert ext.all(nn.dropout(x, 0.5, training=False) == 1) and not nn.dropout(x, 1, key).any()


@pytest.mark.filterwarnings("error:jit")
def test_a_jitted_training_step_follows_pytorch():
    arrays = {"w": rng.standard_normal(3), "b": rng.standard_normal(3)}
    batches, options = rng.standard_normal((5, 4, 3, 6)), {"betas": (0.8, 0.99), "weight_decay": 0.1}
    leaves = {name: torch.tensor(each, requires_grad=True) for name, each in arrays.items()}
    optimiser = torch.optim.AdamW(leaves.values(), **options)
    ours, theirs = ([library.zeros(3, dtype=library.float64) for _ in range(2)] for library in (ext, torch))

    def loss(library, statistics, p, x):
        return library.silu(library.batch_norm(x, *statistics, p["w"], p["b"], training=True)).mean()

    @ext.jit
    def step(params, state, x, lr):
        grads = ext.grad(lambda p: loss(nn, ours, p, x))(params)
        return nn.adamw(params, dict(reversed(grads.items())), state, lr=lr, **options)

    params, state = {name: ext.asarray(each) for name, each in arrays.items()}, None
    for count, x in enumerate(batches, 1):
        params, state = step(params, state, ext.asarray(x), ext.asarray(0.1 / count, ext.float64))
        optimiser.param_groups[0]["lr"] = 0.1 / count
        optimiser.zero_grad()
        loss(functional, theirs, leaves, torch.tensor(x)).backward()
        optimiser.step()
    for mine, peer in zip([*params.values(), *ours], [*leaves.values(), *theirs]):
        np.testing.assert_allclose(mine.numpy(), peer.numpy(force=True), rtol=1e-9)


def test_adamw_keeps_wide_moments_and_skips_what_has_no_gradient():
    half, ids = ext.ones(2, ext.bfloat16, device="ndarray"), ext.arange(2, device="ndarray")
    (moved, frozen, same, name), state = nn.adamw(
        [half, half, ids, "a"], [half, None, None, None], lr=0.5, betas=(0, 0)
    )
    assert (moved.dtype, state.mean[0].dtype) == (ext.bfloat16, ext.float32) and ext.allclose(moved, 0.495, atol=2e-3)
    assert frozen is half and same is ids and name == "a"


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: nn.pad(x, (1, 1, 2, 2)), ShapeError, "pad: pad_width"),
        (lambda x: nn.pad(x, -1), ShapeError, "pad: pad_width"),
        (lambda x: nn.pad(x, 1, "replicate"), InvalidArgument, "use constant, edge"),
        (lambda x: nn.max_pool2d(x, 5), ShapeError, "max_pool2d: no window"),
        (lambda x: nn.avg_pool2d(x, 2, padding=2), InvalidArgument, "at most half"),
        (lambda x: nn.avg_pool1d(x, 2, 0), InvalidArgument, "stride=0"),
        (lambda x: nn.batch_norm(x), InvalidArgument, "running_mean"),
        (lambda x: nn.group_norm(x, 2), ShapeError, "3 channels"),
        (lambda x: nn.dropout(x, 0.5), InvalidArgument, "needs a key"),
        (lambda x: nn.adamw({"w": x}, {"v": x}), KindMismatch, r"nothing for params\['w'\]"),
        (lambda x: nn.adamw([x], [x[0]]), ShapeError, r"params\[0\] has shape"),
    ],
)
def test_bad_arguments_are_refused(call, error, words):
    with pytest.raises(error, match=words):
        call(ext.ones((2, 3, 4), device="ndarray"))


def test_explain_names_public_ops_and_not_their_helpers():
    step = ext.jit(lambda x: ext.clip(ext.nn.gelu(x), 0, 1))
    forward, _, backward = step.explain(ext.ones(3, device="ndarray").track()).partition("backward:")
    assert "gelu, clip" in forward and "gelu" in backward and " _" not in forward + backward

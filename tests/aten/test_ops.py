"""Layers, models and PyTorch's op database through `backend="ext"`, with nothing left in PyTorch."""

import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from aten import models
from aten.comparing import check, compiled
from support import ROOT, run
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

import ext
from ext.aten.memory import memory_for
from ext.aten.recording import StageRecorder
from ext.aten.stages import Stage

attend = F.scaled_dot_product_attention
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def _fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def masked_attention(q, k, v):
    """One row sees nothing, and another has the least float everywhere, which hides nothing."""
    mask = torch.zeros(5, 7).index_fill(0, torch.tensor([1]), -torch.inf)
    mask[2], mask[3, 4:] = torch.finfo().min, torch.finfo().min
    out = attend(q, k, v, mask)
    return out[:, :, [0, 1, 3, 4]], out[:, :, 2].detach()


def mixed_dtypes(x, n):
    half, byte = x.bfloat16(), n.to(torch.uint8)
    return half * x[0, 0], half == 0.1, byte - 7, n / 2, n.div(-2, rounding_mode="trunc"), n.fmod(-3), (n > 0) + 1.5


def scatters(x, source):
    index = torch.tensor([[0, 2, 0], [2, 2, 1]])
    sums = x.scatter_add(0, index, source), x.index_put((index, index.flip(1)), source, accumulate=True)
    reduced = [x.scatter_reduce(1, index, source, how, include_self=how == "amin") for how in ("mean", "amax", "amin")]
    return *sums, *reduced, x.gather(1, index)


def adam_step(x, grad):
    moments = torch._foreach_lerp([x.detach()], [grad.detach()], 0.1)
    moments[0].addcmul_(grad.detach(), x.detach(), value=0.5)
    return torch._foreach_addcdiv([x.detach()], moments, torch._foreach_add(torch._foreach_abs(moments), 1.0), -0.1)


ENCODER = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True).eval().requires_grad_(False)


def fast_paths(x):
    """In inference, PyTorch has one op for each of these."""
    x, hidden = x.detach(), torch.arange(5) > torch.tensor([[4], [2]])
    return ENCODER(x), ENCODER(x, src_key_padding_mask=hidden), *ENCODER.self_attn(x, x, x, key_padding_mask=hidden)


def counts(x):
    x = x.detach()
    return x.histc(4, -1, 1), x.median(1), x.kthvalue(2, 0), torch.cdist(x, x, 1)


def searches(keys, values):
    keys, values = (keys.detach() * 2).round(), (values.detach() * 2).round().masked_fill(values > 1.2, torch.nan)
    rows, order = keys.sort()
    batched = torch.searchsorted(rows, values), torch.searchsorted(keys, values, right=True, sorter=order)
    return (
        *batched,
        torch.searchsorted(rows[0].long(), values + 0.5, out_int32=True),
        torch.bucketize(values[0, 0], rows[1]),
    )


IMAGE, QKV = (2, 4, 7, 6), [(1, 4, 5, 16), (1, 2, 7, 16), (1, 2, 7, 16)]
RESIZES = [((3, 8), "bilinear"), ((3, 8), "bicubic"), ((9, 4), "bicubic")]
CASES = {
    "causal attention with shared heads": (partial(attend, is_causal=True, enable_gqa=True), *QKV),
    "masked attention": (masked_attention, (1, 2, 5, 16), *QKV[1:]),
    "dtypes": (lambda x: mixed_dtypes(x.detach().clamp(0.1, 1), torch.arange(-4, 4)), (2, 3)),
    "scatters": (scatters, (3, 3), (2, 3)),
    "fast paths": (fast_paths, (2, 5, 16)),
    "batch norm in inference": (nn.BatchNorm2d(4).eval(), IMAGE),
    "searches": (searches, (3, 11), (3, 9)),
    "counts": (counts, (3, 6)),
    "weight norm": (lambda v, g: torch._weight_norm(v, g, 2), (3, 2, 4), (1, 1, 4)),
    "masked writes": (lambda x, y: (x.masked_scatter(x > 0, y), x.take(torch.tensor([5, -1, 5]))), (3, 4), (12,)),
    "checkpoint": (lambda x: checkpoint(lambda y: F.layer_norm(y, (4,)).sin(), x, use_reentrant=False), (3, 4)),
    "optimiser": (adam_step, (5,), (5,)),
    "transposed convolution": (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), IMAGE),
    "pooling": (lambda x: (F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 2)), IMAGE),
    "adaptive pooling": (lambda x: (F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, (3, 4))), IMAGE),
    "resizing": (lambda x: [F.interpolate(x, (9, 8), mode=mode) for mode in ("nearest", "bilinear", "bicubic")], IMAGE),
    "antialiasing": (
        lambda x: [F.interpolate(x, size, mode=mode, antialias=True) for size, mode in RESIZES],
        IMAGE,
    ),
    "padding": (lambda x: [F.pad(x, (1, 2, 0, 1), mode) for mode in ("reflect", "replicate", "circular")], IMAGE),
    "norms": (nn.Sequential(nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.RMSNorm(6), nn.LayerNorm((7, 6))), IMAGE),
    "activations": (nn.Sequential(nn.PReLU(), nn.Mish(), nn.Hardswish(), nn.ELU(), nn.Softplus(), nn.GLU()), (3, 4)),
    "transformer": (nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), (2, 5, 16)),
    "losses": (
        lambda x: F.cross_entropy(x, torch.tensor([1, -100, 2]), x[0].detach().abs(), label_smoothing=0.1),
        (3, 4),
    ),
    "patches": (lambda x: (F.fold(F.unfold(x, 2), (7, 6), 2), F.pixel_shuffle(x, 2), x.unfold(2, 3, 2) * 2), IMAGE),
    "routing": (lambda x: (x.topk(2).values, x.sort(0).values, F.one_hot(x.argmax(1), 4), x.cumsum(1).tril()), (3, 4)),
    "scans": (lambda x: (x.detach().log().round().cummin(1), x.detach().logcumsumexp(0)), (3, 70)),
    "triangles": (lambda a, b: (b.cholesky_solve(a + 4 * torch.eye(3)), torch.linalg.pinv(b)), (3, 3), (2, 3, 2)),
    "spectra": (lambda x: torch.fft.irfft(torch.fft.rfft(x) * 2j, 8) + torch.fft.fft(x).abs(), (3, 8)),
}
QUICK = ("batch norm in inference", "dtypes", "masked attention", "optimiser")


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in CASES])
def test_common_ops_agree_with_pytorch(name):
    function, *shapes = CASES[name]
    if name in (*QUICK, "transposed convolution"):
        check(function, *map(randn, shapes))
    else:  # the interpreter needs no compiler, and these test the lowerings
        check(function, *map(randn, shapes), calls=1, options={"device": "ndarray"})


@pytest.mark.parametrize("name", [name if name == "bert" else slow(name) for name in models.NAMES])
@pytest.mark.slow
def test_a_model_and_its_gradients_agree_with_pytorch(name):
    model, inputs = models.build(name)
    check(model.train(name == "resnet"), tolerance=1e-3, **inputs)


@pytest.mark.slow
def test_a_mixture_of_experts_stays_in_ext():
    model, inputs = models.build("mixtral")
    check(model, calls=1, tolerance=1e-3, options={"device": "ndarray"}, **inputs)


@pytest.mark.parametrize(
    "shapes", [[(24, 16), (4, 16, 8)], [(16, 24), (24, 8)], [(4, 8, 16), (16, 24)], [(4, 8, 16), (4, 16, 8)]], ids=str
)
def test_grouped_matmuls_agree_with_pytorch(shapes):
    ends = torch.tensor([8, 8, 16, 24], dtype=torch.int32) if min(map(len, shapes)) == 2 else None
    a, b = (randn(shape).bfloat16() for shape in shapes)
    check(lambda a, b: torch._grouped_mm(a, b, ends), a, b, calls=1, tolerance=2e-2, options={"device": "ndarray"})


@pytest.mark.slow
def test_a_layer_trains_under_autocast_at_any_length():
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)

    def function(x):
        with torch.autocast("cpu"):
            return layer(x)

    run = compiled(function, dynamic=True, device="ndarray")
    for length in (5, 7):
        check(function, randn(2, length, 16), run=run, calls=1, tolerance=5e-2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_functions_are_accurate_in_their_tails(dtype):
    def functions(x, unit):
        own = [getattr(torch.special, name)(x) for name in ("erfc", "erfcx", "gammaln", "digamma", "i0", "i1e")]
        return *own, torch.polygamma(3, x), unit.erfinv(), torch.special.ndtri(unit)

    edges, small = torch.tensor([0.0, -0.0, 1, 2, -3, torch.nan]), torch.logspace(-30, -1, 30)
    x, unit = torch.cat([torch.linspace(-8.3, 25, 90), edges]), torch.cat([small, 1 - small, -small, edges])
    found = compiled(functions, device="ndarray")(x.to(dtype), unit.to(dtype))
    expected = [each.to(dtype) for each in functions(x.double(), unit.double())]
    finfo = torch.finfo(dtype)
    torch.testing.assert_close(found, expected, rtol=300 * finfo.eps, atol=finfo.tiny, equal_nan=True)


def test_attention_with_dropout_drops_weights():
    q, v = torch.zeros(1, 1, 40, 40, requires_grad=True), torch.eye(40)[None, None]
    out = compiled(lambda q: attend(q, q, v, dropout_p=0.5), device="ndarray")(q)
    out.sum().backward()
    assert out.unique().tolist() == pytest.approx([0, 2 / 40]) and not q.grad.any()


def test_checkpointed_attention_is_ours_in_both_passes():
    function = partial(checkpoint, lambda x: attend(x, x.sin(), x.cos()).tanh(), use_reentrant=False)
    check(lambda x: function(x), randn(1, 2, 5, 8), calls=1, options={"device": "ndarray"})


def test_large_ops_reach_our_layers():
    def function(x, labels):
        x = F.layer_norm(x, (16,))
        return F.cross_entropy(attend(x, x, x, is_causal=True).flatten(0, 2), labels)

    x, labels = randn(2, 2, 12, 16, requires_grad=True), torch.randint(16, (48,))
    with ext.profile() as profile:
        compiled(function)(x, labels).backward()
    assert {"layer_norm", "flash_attention", "cross_entropy"} <= {row.name for row in profile.rows}


@pytest.mark.parametrize("name", ["flash", "efficient", "cudnn"])
def test_cudas_attention_ops_are_lowered(name):
    """They are recorded on fake CUDA tensors, and the steps then run on the CPU."""
    op, backward = (getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention{end}") for end in ("", "_backward"))
    real = [randn(1, 2, 5, 16, requires_grad=True) for _ in range(4)]
    recorder = StageRecorder(ext.device("cpu"), torch.device("cuda", 0))
    with recorder.faking():
        *qkv, grad = fakes = [recorder.stand_in(torch.empty(1, 2, 5, 16, device="cuda:0")) for _ in real]
        extra = () if name == "flash" else (None, True)
        out, sums, *rest = recorder.node(op.default, [*qkv, *extra, 0.0, True], {}, True)
        args = {
            "flash": lambda: (out, sums, *rest[:4], 0.0, True, *rest[4:6]),
            "efficient": lambda: (None, out, sums, *rest, 0.0, [True, True, True, False], True),
            "cudnn": lambda: (out, sums, *rest[4:6], None, *rest[:4], 0.0, True),
        }[name]()
        results = out, *recorder.node(backward.default, [grad, *qkv, *args], {}, True)[:3]
    inputs, outputs = ([recorder.value_of(each) for each in group] for group in (fakes, results))
    stage = Stage(recorder, memory_for(torch.device("cpu"), None), inputs, (), outputs, (), False)
    expected = attend(*real[:3], is_causal=True)
    torch.testing.assert_close(stage(real), [expected, *torch.autograd.grad(expected, real[:3], real[3])])


@pytest.mark.slow
def test_a_sample_of_pytorchs_op_database():
    print(run(sys.executable, ROOT / "tests/aten/op_database.py", "--count", 20, "--device", "ndarray").stdout)

"""`nn.attention` and prompts through `paged_attention`, against PyTorch in float64."""

import numpy as np
import pytest
from blocks import simulated

import ext
from ext import lang as kl
from ext.errors import DTypeError, InvalidArgument, KindMismatch, ShapeError

torch = pytest.importorskip("torch")

TOLERANCE = {"float64": 1e-12, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
ON_A_GPU = [(name, "float16") for name in simulated.gpus()]


@kl.func
def capped(s, b, h, i, j):
    if j == 3:
        return s * s
    return 2 * kl.tanh(s / 2) - abs(i - j) * (h + b + 1) / 64


def expected(q, k, v, causal=False, window=None, scale=None, mask=None, lengths=None, score=None):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    s = torch.einsum("bthd,bshd->bhts", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    b, h, i, j = torch.meshgrid(*map(torch.arange, s.shape), indexing="ij")
    if score:
        s = torch.where(j == 3, s * s, 2 * torch.tanh(s / 2) - (i - j).abs() * (h + b + 1) / 64)
    away = i + k.shape[1] - q.shape[1] - j
    seen = ((away >= 0) | (not causal)) & (away.abs() < (window or 1 << 30))
    if lengths is not None:
        seen = seen & (j < lengths[b])
    if mask is not None:
        s, seen = (s, seen & mask) if mask.dtype == torch.bool else (s + mask, seen & (mask > -torch.inf))
    weights = torch.where(seen.any(-1, keepdim=True), s.masked_fill(~seen, -torch.inf), 0).softmax(-1) * seen
    return torch.einsum("bhts,bshd->bthd", weights, v)


def documents(t, s):
    """Block-diagonal, with some first keys that everyone sees, so that whole squares between are hidden."""
    i, j = np.ogrid[:t, :s]
    return (i // 130 == j // 130) | (j < 2)


def biases(t, s):
    return np.where(documents(t, s), np.random.default_rng(1).standard_normal((2, 1, s)), -np.inf)


CASES = {
    "plain": ((1, 70, 1, 16), 150, 1, {}),
    "causal": ((2, 150, 2, 64), 150, 1, {"causal": True}),
    "more keys": ((1, 37, 2, 80), 201, 2, {"causal": True, "window": 70}),
    "more queries": ((1, 140, 1, 96), 9, 1, {"causal": True, "scale": -0.2}),
    "both sides": ((1, 200, 1, 32), 200, 1, {"window": 5}),
    "ragged": ((3, 33, 2, 24), 140, 1, {"lengths": np.array([131, 0, 7])}),
    "documents": ((1, 400, 1, 16), 400, 1, {"mask": documents(400, 400)}),
    "bias": ((1, 135, 2, 16), 270, 2, {"mask": biases(135, 270), "causal": True}),
    "score": ((2, 40, 2, 16), 50, 2, {"score": capped, "causal": True}),
    "wide": ((1, 70, 1, 256), 70, 1, {"causal": True}),
    "odd": ((1, 19, 3, 7), 23, 1, {}),
}


def check(device, dtype, shape, s, kv_heads, options):
    rng, wanted = np.random.default_rng(0), getattr(ext, dtype)
    shapes = (shape, *[(shape[0], s, kv_heads, shape[3])] * 2, shape)
    *inputs, weights = (rng.standard_normal(each).astype(wanted.dtype).astype("f8") for each in shapes)
    options = dict(options)
    if "mask" in options and options["mask"].dtype != bool:
        inputs.append(options.pop("mask").astype(wanted.dtype).astype("f8"))
    names, convert = (
        ("q", "k", "v", "mask"),
        lambda to: {n: to(x) if isinstance(x, np.ndarray) else x for n, x in options.items()},
    )
    theirs = [torch.tensor(x, requires_grad=True) for x in inputs]
    result = expected(**dict(zip(names, theirs)), **convert(torch.tensor))
    wants = [result, *torch.autograd.grad((result * torch.tensor(weights)).sum(), theirs)]
    for b, length in enumerate(options.get("lengths", ())):
        inputs[1][b, length:] = inputs[2][b, length:] = np.nan
    given = convert(lambda x: ext.asarray(x if x.dtype == bool else x.astype("i"), device=device))

    def attend(*tensors):
        return ext.nn.attention(*tensors[:3], **dict(zip(["mask"], tensors[3:])), **given)

    ours = [ext.asarray(x.astype(wanted.dtype), device=device) for x in inputs]
    out, pull_back = ext.vjp(attend, *ours)
    found = [out, *pull_back(ext.asarray(weights.astype(wanted.dtype), device=device))]
    for name, got, want in zip(("out", *names), found, wants, strict=False):
        want = want.detach().numpy()
        assert got.dtype is wanted
        np.testing.assert_allclose(
            got.numpy().astype("f8"), want, atol=TOLERANCE[dtype] * max(abs(want).max(), 1), err_msg=name
        )
    return attend, ours, out


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("target", "dtype"), [("ndarray", "float32"), ("cpu", "float32"), ("hopper", "bfloat16"), *ON_A_GPU]
)
@pytest.mark.slow
def test_values_and_gradients_are_pytorchs(target, dtype, case):
    check(simulated.device(target), dtype, *CASES[case])


@pytest.mark.parametrize(
    ("target", "dtype", "case"),
    [
        ("cpu", "float64", "causal"),
        ("cpu", "bfloat16", "ragged"),
        ("ampere", "float16", "more keys"),
        ("fragments", "float16", "ragged"),
        ("opaque", "float16", "more queries"),
        ("webgpu", "float32", "odd"),
    ],
)
def test_other_dtypes_and_devices(target, dtype, case):
    attend, inputs, out = check(simulated.device(target), dtype, *CASES[case])
    np.testing.assert_array_equal(attend(*inputs).numpy(), out.numpy())


@pytest.mark.parametrize("case", ["ragged", "bias", "score", "more queries"])
def test_the_route_for_backends_with_no_compiler_agrees(case, monkeypatch):
    monkeypatch.setattr("ext.nn.sdpa.WIDEST_HEAD", 0)
    check(ext.device("ndarray"), "float64" if case != "score" else "float32", *CASES[case])


@pytest.mark.parametrize("shape", [(0, 3, 2, 4), (1, 0, 2, 4), (1, 3, 2, 0)])
@pytest.mark.parametrize("keys", [0, 2])
def test_empty_tensors_give_zeros(shape, keys):
    kv = ext.zeros((shape[0], keys, 1, shape[3]), device="ndarray")
    np.testing.assert_array_equal(ext.nn.attention(ext.ones(shape, device="ndarray"), kv, kv).numpy(), np.zeros(shape))


def test_tiles_that_a_mask_hides_are_never_read():
    q = ext.ones((1, 256, 1, 16))
    values = np.ones((1, 512, 1, 16), "f")
    values[:, 128:384] = np.nan
    mask = ext.asarray(np.isfinite(values[0, :, 0, 0]))
    assert (ext.nn.attention(q, ext.asarray(values), ext.asarray(values), mask=mask).numpy() == 1).all()


def test_a_new_length_compiles_nothing():
    def step(length):
        x = ext.ones((1, length, 2, 16))
        ext.vjp(lambda x: ext.nn.attention(x, x + 0, x + 1, causal=True), x)[1](x)

    from ext.lang.blocks.specialise import Blocks

    step(150)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Blocks, "specialise", lambda *args: pytest.fail("it compiled"))
        for length in (7, 128, 301):
            step(length)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": ext.ones((1, 5, 3, 4)), "v": ext.ones((1, 5, 3, 4))}, ShapeError, "kv_h dividing h"),
        ({"q": ext.ones((5, 2, 4))}, ShapeError, r"needs q \[b, t, h, d\]"),
        ({"v": ext.ones((1, 5, 2, 4), dtype=ext.float16)}, DTypeError, "one dtype"),
        ({"mask": ext.ones((5, 4))}, ShapeError, "does not broadcast"),
        ({"lengths": ext.asarray([1, 2])}, ShapeError, "one for each sequence"),
        ({"window": 0}, InvalidArgument, "at least 1"),
        ({"score": lambda s, b, h, i, j: s}, KindMismatch, "score"),
        ({"score": kl.func(lambda s: s)}, KindMismatch, "must take"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    x = ext.ones((1, 5, 2, 4))
    with pytest.raises(error, match=message):
        ext.nn.attention(**{"q": x, "k": x, "v": x} | change)


def test_a_second_derivative_is_pytorchs():
    data = np.random.default_rng(0).normal(size=(1, 3, 1, 4))
    first = ext.grad(lambda x: ext.sum(ext.nn.attention(x, x, x) ** 2))
    theirs = torch.func.grad(lambda x: (expected(x, x, x) ** 2).sum())
    found = ext.grad(lambda x: ext.sum(first(x)))(ext.asarray(data, device="ndarray"))
    np.testing.assert_allclose(found.numpy(), torch.func.grad(lambda x: theirs(x).sum())(torch.tensor(data)))


@pytest.mark.parametrize(
    ("target", "dtype"), [("ndarray", "float32"), ("cpu", "float32"), ("hopper", "float16"), *ON_A_GPU]
)
@pytest.mark.parametrize("window", [None, 40])
def test_a_prompt_through_pages_is_dense_attention(target, dtype, window):
    rng, device, page, t = np.random.default_rng(0), simulated.device(target), 16, 70
    lengths, table = np.array([150, 75, 90], "i"), rng.permutation(30).reshape(3, 10).astype("i")
    q, k, v = (rng.standard_normal(shape).astype(dtype) for shape in ((3, t, 2, 32), *[(30, page, 1, 32)] * 2))
    want = []
    for b, length in enumerate(lengths):
        own = [torch.tensor(x[table[b]].reshape(1, -1, 1, 32)[:, :length], dtype=torch.float64) for x in (k, v)]
        want.append(expected(torch.tensor(q[b : b + 1], dtype=torch.float64), *own, causal=True, window=window).numpy())
        for pool in (k, v):
            pool[table[b, length // page], length % page :] = pool[table[b, length // page + 1 :]] = np.nan
    want, position = np.concatenate(want), 90 - t + np.arange(t)
    table[2, 2] = -1
    want[2, (position >= 32) & (position - (window or 1000) < 47)] = np.nan
    got = ext.nn.paged_attention(*(ext.asarray(x, device=device) for x in (q, k, v, table, lengths)), window=window)
    np.testing.assert_allclose(got.numpy(), want, atol=TOLERANCE[dtype] * 3)


@pytest.mark.parametrize(
    ("target", "dtype", "heads", "d", "page", "window"),
    [
        *(
            ("cpu", "float32", 20, 72, 5, 70),
            ("hopper", "bfloat16", 6, 32, 16, 70),
            ("hopper", "float16", 6, 64, 16, 200),
        ),
        pytest.param("ampere", "float16", 36, 48, 5, 70, marks=pytest.mark.slow),
        *((name, "float16", 36, *each) for name in simulated.gpus() for each in ((80, 5, 70), (256, 16, 200))),
    ],
)
def test_decoding_reads_only_its_window_and_reports_a_missing_page(target, dtype, heads, d, page, window):
    device, rng, lengths = simulated.device(target), np.random.default_rng(0), np.int32([139, 1, 40])
    q, k, v = (
        rng.standard_normal((3, n, h, d)).astype(getattr(ext, dtype).dtype) for n, h in ((2, heads), (160, 2), (160, 2))
    )
    table = rng.permutation(480 // page).astype(np.int32).reshape(3, -1)
    unseen = (np.arange(160) >= lengths[:, None]) | (np.arange(160) < lengths[:, None] - window - 1)
    pools = [np.where(unseen[..., None, None], np.nan, x).astype(x.dtype).reshape(-1, page, 2, d) for x in (k, v)]
    pools = [pool[np.argsort(table, axis=None)] for pool in pools]
    table[2, 1] = -1
    given = (ext.asarray(x, device=device) for x in (q, *pools, table, lengths))
    got = ext.nn.paged_attention(*given, window=window).numpy().astype("f8")
    for b, length in enumerate(lengths[:2]):
        own = (torch.from_numpy(x.astype("f8")) for x in (q[b, None], k[b, None, :length], v[b, None, :length]))
        np.testing.assert_allclose(got[b], expected(*own, causal=True, window=window)[0], atol=TOLERANCE[dtype])
    assert np.isnan(got[2]).all()

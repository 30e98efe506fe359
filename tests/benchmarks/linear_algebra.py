"""`ext.linalg` beside NumPy and PyTorch: `python tests/benchmarks/linear_algebra.py [ROW...]`. `cpu` needs no GPU."""

import statistics
import time

import numpy as np
from harness import main, medians, report, rotating

import ext

NAMES = ("cholesky", "solve", "inv", "slogdet", "qr", "eigh", "svd")
rng = np.random.default_rng(0)


def inputs(name, shape, dtype=np.float32):
    a = rng.standard_normal(shape, dtype)
    if name in ("cholesky", "eigh"):  # the eigenvalues of the sum lie within 3 sqrt(n)
        a = a + a.mT + (name == "cholesky") * 4 * shape[-1] ** 0.5 * np.eye(shape[-1], dtype=dtype)
    return (a, rng.standard_normal((*shape[:-1], 1), dtype)) if name == "solve" else (a,)


def check(name, arrays, found):
    """The backward error on the last matrix, along a random direction."""
    a, *b = (each.reshape(-1, *each.shape[-2:])[-1].astype(float) for each in arrays)
    parts = [each[(-1,) * (arrays[0].ndim - 2)].numpy() for each in (found if isinstance(found, tuple) else [found])]
    if name == "slogdet":
        return np.testing.assert_allclose(parts, np.linalg.slogdet(a), rtol=1e-3)
    v = rng.standard_normal((a.shape[1], 1))
    x, expected = {
        "cholesky": lambda low: (v, low @ (low.T @ v)),
        "solve": lambda x: (x, b[0]),
        "inv": lambda inverse: (inverse @ v, v),
        "qr": lambda q, r: (v, q @ (r @ v)),
        "eigh": lambda w, q: (v, q @ (w[:, None] * (q.T @ v))),
        "svd": lambda u, s, vh: (v, u @ (s[:, None] * (vh @ v))),
    }[name](*parts)
    assert np.linalg.norm(a @ x - expected) < 1e-5 * np.linalg.norm(a) * np.linalg.norm(x), name


def contender(library, name, arrays, convert):
    function, options = getattr(library, name), {"full_matrices": False} if name == "svd" else {}
    call = rotating(lambda *args: function(*args, **options), [list(map(convert, arrays)) for _ in range(2)])
    if library is ext.linalg:
        check(name, arrays, call())
    return call


def timed(contenders, sync=lambda: None, seconds=0.3):
    """Medians, with as many repeats as fit in about this time."""
    once = []
    for each in contenders:
        each(), sync()
        start = time.perf_counter()
        each(), sync()
        once.append(time.perf_counter() - start)
    return once if sum(once) > seconds else medians(*contenders, repeats=min(int(seconds / sum(once)), 25), sync=sync)


def summary(label, ratios):
    print(f"| {label} | | | geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x | |")


def cpu():
    ratios = []
    for shape, dtype in (((2000, 32, 32), np.float32), ((200, 200), np.float64), ((1000, 1000), np.float32)):
        for name in NAMES:
            arrays = inputs(name, shape, dtype)
            ours = contender(ext.linalg, name, arrays, lambda x: ext.asarray(x, device="cpu"))
            mine, peer = timed([ours, contender(np.linalg, name, arrays, np.copy)], seconds=2)
            report(f"cpu: {name} {dtype.__name__} {'x'.join(map(str, shape))}", mine, "NumPy", peer, 0.9)
            ratios.append(peer / mine)
    summary("cpu", ratios)


def beside_torch(devices, work, target):
    import torch

    def sync():
        torch.cuda.synchronize()
        for device in devices:
            ext.device(device).synchronize()

    ratios = {device: [] for device in devices}
    for name, shape in work:
        arrays = inputs(name, shape)
        ours = [contender(ext.linalg, name, arrays, lambda x, d=d: ext.asarray(x, device=d)) for d in devices]
        *times, peer = timed([*ours, contender(torch.linalg, name, arrays, lambda x: torch.tensor(x).cuda())], sync)
        for device, mine in zip(devices, times):
            report(f"{device}: {name} {'x'.join(map(str, shape))}", mine, "PyTorch", peer, target)
            ratios[device].append(peer / mine)
    for device in devices:
        summary(device, ratios[device])


def vendor():
    shapes = ((10_000, 32, 32), (300, 300), (1500, 1500))
    beside_torch(["cuda"], [(name, shape) for shape in shapes for name in NAMES], 0.9)


def portable():
    beside_torch(["vulkan", "wgpu"], [(name, (10_000, 32, 32)) for name in NAMES], 1.0)
    beside_torch(["vulkan", "wgpu"], [(name, (4096, 4096)) for name in ("cholesky", "solve")], 0.3)


if __name__ == "__main__":
    main([cpu, vendor, portable])

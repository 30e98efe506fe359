"""The FFT beside SciPy's and PyTorch's: `python tests/benchmarks/fourier.py [ROW...]`. All but `cpu` need a GPU."""

from functools import partial

import numpy as np
import scipy.fft
import torch
from harness import main, medians, on_gpu, report, rotating

import ext
from ext import fft

rng = np.random.default_rng(0)


def signals(*shape):
    return rng.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]


def checked(function, data, device, expected):
    """A contender that takes turns over two copies of the data. `expected` is the result's first rows."""
    sets = [(ext.asarray(data, device=device),) for _ in range(2)]
    assert np.linalg.norm(function(*sets[0])[: len(expected)].numpy() - expected) < 2e-6 * np.linalg.norm(expected)
    return rotating(function, sets)


def cpu():
    """Batches of 1 to 32 MiB, with lengths made of 2, 3 and 5 from 16 to 65,536."""
    cores, smooth = ext.device("cpu").properties.compute_units, [n for n in range(16, 65537) if 30**16 % n == 0]
    times = {"fft": [], "rfft": [], "irfft": []}
    for n in rng.choice(smooth, 24, p=(weights := np.gradient(np.log(smooth))) / weights.sum()).tolist():
        data = signals(max(int(2 ** rng.uniform(17, 22)) // n, 2), n)
        for name, given in (("fft", data), ("rfft", data.real.copy()), ("irfft", data[:, : n // 2 + 1].copy())):
            peer = partial(getattr(scipy.fft, name), n=n, workers=cores)
            ours = checked(partial(getattr(fft, name), n=n), given, "cpu", peer(given[:2]))
            times[name].append(medians(ours, rotating(peer, [(given.copy(),) for _ in range(2)]), calls=2, repeats=5))
    for name, pairs in times.items():
        mine, peer = np.exp(np.log(pairs).mean(0))
        worst = min(theirs / ours for ours, theirs in pairs)
        report(f"cpu: `{name}`, mean of 24 drawn batches; worst {worst:.2f}x", mine, "`scipy.fft`", peer, 1.25)


def in_torch(function, data):
    return rotating(function, [(torch.from_numpy(data).cuda(),) for _ in range(2)])


def vendor():
    for shape in ((16384, 4096), (64, 1 << 20), (16384, 1009)):
        data = signals(*shape)
        expected = np.fft.fft(data[:2].astype(complex))
        portable = checked(fft.Executor(portable=True).fft, data, "cuda", expected)
        mine, own, peer = on_gpu(
            "cuda", checked(fft.fft, data, "cuda", expected), portable, in_torch(torch.fft.fft, data)
        )
        report(f"cuda: complex64 {shape[0]}x{shape[1]}", mine, "`torch.fft`", peer, 0.95)
        report("the same, portable", own, "cuFFT", mine, 0.75 if shape[1] == 4096 else None)
        for backend in ("wgpu", "vulkan") * (shape[1] == 4096):
            (own,) = on_gpu(backend, checked(fft.fft, data, backend, expected))
            report(f"the same, through {backend}", own, "cuFFT", mine, 0.55)


def convolution():
    data, taps = signals(16384, 4096), signals(4096)
    h, spectrum = ext.asarray(taps, device="cuda"), torch.fft.fft(torch.from_numpy(taps).cuda())
    expected = np.fft.ifft(np.fft.fft(data[:2].astype(complex)) * np.fft.fft(taps.astype(complex)))
    ours = checked(lambda x: fft.convolve(x, h, "circular"), data, "cuda", expected)
    mine, peer = on_gpu("cuda", ours, in_torch(lambda x: torch.fft.ifft(torch.fft.fft(x) * spectrum), data))
    report("cuda: circular convolution 16384x4096, one filter", mine, "PyTorch's fft, multiply, ifft", peer, 2)


if __name__ == "__main__":
    main([cpu, vendor, convolution])

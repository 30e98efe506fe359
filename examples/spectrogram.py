"""Turns a WAV file into a log-mel spectrogram, as a PNG, on any device.

python examples/spectrogram.py speech.wav
python examples/spectrogram.py speech.wav -o speech.png --device cuda --mels 80

It needs scipy and pillow.
"""

from __future__ import annotations

import argparse
import io
import math
import struct
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy.io import wavfile

import ext

RANGE_DB = 80  # from the loudest point down to black
COLOURS = ((0, 0, 4), (80, 18, 123), (183, 55, 121), (252, 137, 97), (252, 253, 191))


def read(path: Path) -> tuple[int, Any]:
    """The sample rate, and the mean of the channels. Its scale does not matter, since the picture is relative."""
    try:
        rate, data = wavfile.read(io.BytesIO(path.read_bytes()))  # given a file, it allocates the stated size
    except (ValueError, EOFError, UnboundLocalError, ZeroDivisionError, struct.error) as error:
        raise ValueError(f"{path} is no WAV file of integer or float samples: {error}") from error
    samples = data.astype(np.float32) - 128 * (data.dtype == np.uint8)
    if not (rate and samples.size and np.isfinite(samples).all()):
        raise ValueError(f"{path} holds no samples, or some that are not finite")
    return rate, (samples if samples.ndim == 1 else samples.mean(1)) / (np.abs(samples).max() or 1)


def mel_filters(rate: int, n_fft: int, count: int) -> Any:
    """Triangles [count, bins] that are evenly spaced in mels. None is narrower than a bin, so none is empty."""
    edges = 700 * np.expm1(np.linspace(0, np.log1p(rate / 2 / 700), count + 2))[:, None] * n_fft / rate
    away = np.arange(n_fft // 2 + 1) - edges[1:-1]
    reach = np.where(away < 0, edges[1:-1] - edges[:-2], edges[2:] - edges[1:-1])
    return np.maximum(1 - np.abs(away) / np.maximum(reach, 1), 0).astype(np.float32)


def log_mel(signal: ext.DispatchTensor, rate: int, n_fft: int, hop: int, mels: int) -> ext.DispatchTensor:
    """Decibels [mels, frames] below the loudest point."""
    power = ext.square(ext.abs(ext.fft.stft(signal, n_fft, hop)))
    bands = ext.asarray(mel_filters(rate, n_fft, mels), device=signal.device) @ power
    return ext.log(ext.maximum(bands / ext.maximum(ext.max(bands), 1e-20), 1e-20)) * (10 / math.log(10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wav", type=Path)
    parser.add_argument("-o", "--output", type=Path, help="by default, the WAV file's name with .png")
    parser.add_argument("--device", help="such as cpu, cuda or wgpu; by default the best that works")
    parser.add_argument("--n-fft", type=int, default=1024, help="samples in a frame")
    parser.add_argument("--hop", type=int, default=256, help="samples from one frame to the next")
    parser.add_argument("--mels", type=int, default=128, help="rows of the picture")
    args = parser.parse_args()
    if min(args.n_fft, args.hop, args.mels) < 1:
        parser.error("--n-fft, --hop and --mels must be at least 1")
    output = args.output or args.wav.with_suffix(".png")
    try:
        if output.resolve() == args.wav.resolve():
            raise ValueError(f"the picture would overwrite {args.wav}; name another with -o")
        rate, samples = read(args.wav)
        signal = ext.asarray(np.pad(samples, (0, max(args.n_fft - len(samples), 0))), device=args.device)
        levels = 1 + log_mel(signal, rate, args.n_fft, args.hop, args.mels).numpy()[::-1] / RANGE_DB
        channels = [np.interp(levels, np.linspace(0, 1, len(COLOURS)), each) for each in zip(*COLOURS)]
        Image.fromarray(np.stack(channels, -1).round().astype(np.uint8)).save(output, "PNG")
    except (ext.ExtError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"{output}: {levels.shape[1]} frames of {args.mels} mels, computed on {signal.device}")


if __name__ == "__main__":
    main()

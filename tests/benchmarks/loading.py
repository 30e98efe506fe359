"""How fast a GGUF file loads from the page cache, and the most host memory that takes, on Linux.

python tests/benchmarks/loading.py [--device DEVICE] [--layers N] [TYPE...]

The file has random blocks in the shapes of Llama-8B's layers. Each load runs in a new process.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

import ext

LAYER = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]


def write(path, kind, layers):
    (values, size), writer = gguf.GGML_QUANT_SIZES[kind], gguf.GGUFWriter(path, "llama")
    data = np.frombuffer(np.random.default_rng(0).bytes(14336 * 4096 // values * size), np.uint8)
    for n, (rows, length) in enumerate(LAYER * layers):
        writer.add_tensor(str(n), data[: rows * length // values * size].reshape(rows, -1), raw_dtype=kind)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()


def measure(path, device):
    device, size = ext.device(device), path.stat().st_size
    ext.zeros(1, device=device).item()
    wall, processor = time.perf_counter(), time.process_time()
    tensors = list(ext.quant.load(path, device=device).values())
    tensors[-1].values[-1:].numpy()
    wall, processor = time.perf_counter() - wall, time.process_time() - processor
    peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    rates = f"{size / wall / 1e9:.2f} GB/s, {size / processor / 1e9:.2f} GB per CPU-second"
    print(f"{path.stem}: {size / 1e9:.2f} GB at {rates}; the process peaks at {peak / size:.2f} times the file")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=["Q8_0", "Q4_0", "Q4_K", "Q6_K"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--file", type=Path, help="time this file instead")
    args = parser.parse_args()
    if args.file:
        measure(args.file, args.device)
    for name in [] if args.file else args.types:
        with tempfile.TemporaryDirectory() as folder:
            write(file := Path(folder) / f"{name}.gguf", gguf.GGMLQuantizationType[name], args.layers)
            subprocess.run([sys.executable, __file__, "--device", args.device, "--file", file], check=True)

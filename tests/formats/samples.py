"""What the stored files hold. `python tests/formats/samples.py FOLDER` writes them with the installed release.

version_1 is from release 0.1.0. Never write it again: a new format version gets a folder of its own.
"""

import contextlib
import os
import pickle
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import ext
from ext import dtypes
from ext import lang as kl
from ext.compiler import serial
from ext.lang import aot
from ext.lang.launching import Grid

SCHEMES = ("int8", "int4", "int2", "fp8_e4m3", "fp8_e5m2", "mxfp4", "nvfp4", "nf4")
GGUF_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "MXFP4")
DENSE = {dtype.name: np.arange(6).reshape(2, 3).astype(dtype.dtype) for dtype in dtypes.ALL}


@kl.kernel
def mixed(x: kl.In, out: kl.InOut, scale: float):
    i, held, total = kl.local_id(), kl.shared(4, ext.float32), 0.0
    held[i] = x[i] * scale
    kl.barrier()
    for k in range(i + 1):
        if k != 1:
            total += kl.sqrt(held[3 - k])
    kl.atomic_add(out, i % 2, total + kl.load(x, 0, width=4)[1])


def tuned(runs):
    """Append to `runs` each candidate that is run. The second one is best, since the first declines."""

    def launcher(x, *, candidate):
        runs.append(candidate)
        return NotImplemented if candidate == 0 else None

    launcher.__module__ = "samples"
    device = ext.device("ndarray")
    device.engine.cache.clear("tuning")
    # A result belongs to one device and one build of its compiler.
    with (
        mock.patch.object(device, "description", "any"),
        mock.patch.object(device.engine.compiler, "fingerprint", "any"),
    ):
        kl.autotune({"candidate": 0}, {"candidate": 1})(launcher)(ext.zeros((4, 16), device=device))


def _quantized():
    import gguf

    rng = np.random.default_rng(0)
    w = ext.asarray(rng.standard_normal((2, 40)), dtype=ext.float32)
    found = {name: ext.quant.quantize(w, name) for name in SCHEMES}
    found["codebook"] = ext.quant.quantize(w, "codebook", codebook=ext.asarray([-1, -0.25, 0.25, 1]))
    found["per tensor"] = ext.quant.quantize(ext.astype(w, ext.bfloat16), "int8", block="tensor")
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(Path(folder) / "m.gguf", "llama")
        for kind in (gguf.GGMLQuantizationType[name] for name in GGUF_TYPES):
            data = rng.integers(0, 256, (1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8) & 0xBF  # no infinite scale
            writer.add_tensor(kind.name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return found | dict(ext.quant.load(folder))


def _session():
    """The frames of a real client, each with a real server's replies."""
    from ext_backend_remote import protocol
    from ext_backend_remote.server.listening import Server
    from ext_backend_remote.server.policy import Policy
    from ext_backend_remote.server.session import Session

    exchanges, feed = [], Session.feed

    def recording(session, frame):
        exchanges.append((frame, list(feed(session, frame))))
        return exchanges[-1][1]

    with mock.patch.object(Session, "feed", recording):
        server = Server([ext.device("cpu")], Policy(1 << 20, allow_kernels=True), "127.0.0.1", 0, max_clients=1)
        device = ext.device(f"remote://127.0.0.1:{server.port}")
        x, out = ext.asarray([16.0, 9, 4, 1], device=device), ext.zeros(2, device=device)
        mixed.launch(x, out, 4.0, groups=1, group=4)
        step = ext.jit(lambda x: ext.sum(ext.reshape(x, (2, 2)) * 2, axis=1, keepdims=True))
        q = ext.quant.quantize(ext.full((2, 32), 7.0, device=device), "int4")
        product = ext.nn.linear(ext.ones((1, 32), device=device), q)
        for result in (out, *(step(x + n) for n in range(4)), product, x[x > 5], ext.sort(x), ext.astype(x, ext.int8)):
            result.numpy()
        with contextlib.suppress(ext.errors.FileError):
            ext.quant.load("absent", device=device)
        device.synchronize()
        device.close()
        server.drain(0)
    return protocol.encode(exchanges)


def write(folder):
    folder.mkdir(exist_ok=True)
    quantized, dense = _quantized(), {name: ext.asarray(array) for name, array in DENSE.items()}
    decoded = {name: ext.quant.dequantize(q).numpy().astype("f") for name, q in quantized.items()}
    np.savez_compressed(folder / "dequantized.npz", **decoded)
    storable = {f"dense {name}": x for name, x in dense.items() if name != "complex128"}
    ext.quant.save(folder / "weights.safetensors", quantized | storable, metadata={"by": "é"})
    others = [dense["float32"].T[::-1], ext.ones(2).track(), ext.empty((2, 3), device="meta"), ext.bfloat16]
    (folder / "tensors.pickle").write_bytes(pickle.dumps((quantized, dense, others)))
    kernel = aot.specialised(mixed, [ext.ones(4), ext.ones(2), 1.0], Grid((1,), (4,)), ext.device("ndarray").properties)
    (folder / "kernel.json").write_text(serial.dumps(kernel))
    with mock.patch.dict(os.environ, EXT_CACHE_DIR=str(folder / "tuning")):
        tuned([])
    (folder / "session.msgpack").write_bytes(_session())


if __name__ == "__main__":
    write(Path(sys.argv[1]))

"""`load` and `save`: weights as a lazy mapping over a file, whatever its format."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ext import dtypes
from ext.backend import lookup
from ext.backend.device import Device
from ext.backend.host import HostEngine
from ext.backend.layout import Layout
from ext.cache import Memo
from ext.dispatch import memory
from ext.dispatch.declare import extension
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.tensor import DispatchTensor
from ext.dispatch.watching import watchers
from ext.errors import FileError, InvalidArgument, KindMismatch, ShapeError
from ext.quant.checkpoints import as_configured
from ext.quant.gguf_files import GgufReader
from ext.quant.reading import FileReader, Packed, ambiguous, listed
from ext.quant.safetensors_files import SafetensorsReader, write
from ext.quant.schemes import Scheme

_readers: Memo[tuple[Any, ...], FileReader] = Memo(4)
_OTHER_FORMATS = (".npy", ".npz", ".pt", ".pth", ".pkl", ".onnx", ".h5", ".hdf5", ".ggml")


def _located(path: Path) -> Path:
    """The file itself, or the one set of weights in a folder. The folder stands for safetensors with no index."""
    if not os.path.isdir(path):
        return path
    for pattern in ("*.safetensors.index.json", "*.safetensors", "*-00001-of-*.gguf", "*.gguf"):
        found = listed(path, pattern)
        if found and pattern == "*.safetensors":
            return path
        if len(found) > 1:
            raise ambiguous(found)
        if found:
            return found[0]
    raise FileError(f"load: {path} holds no .safetensors or .gguf file")


def _stamp(reader: FileReader) -> list[int]:
    """What tells one version of a reader's files from another."""
    try:
        return [n for each in map(os.stat, reader.paths) for n in (each.st_ino, each.st_size, each.st_mtime_ns)]
    except OSError:
        return []


def _open(path: Path) -> FileReader:
    if os.path.isdir(path):
        return as_configured(SafetensorsReader.of_folder(path), path)
    try:
        with open(path, "rb") as file:
            head = file.read(8)
    except (OSError, ValueError) as error:
        raise FileError(f"load: cannot read {path}: {getattr(error, 'strerror', error)}") from error
    if head.startswith(b"GGUF"):
        return GgufReader(path)
    # A safetensors file starts with a 64-bit length, whose upper half is zero.
    if path.suffix.lower() == ".json" and head[4:] != bytes(4):
        return as_configured(SafetensorsReader.of_index(path), path.parent)
    return SafetensorsReader.of_file(path)


def _filled(found: Packed, device: Device) -> dict[str, DispatchTensor]:
    """The parts that are still to be written. Host memory takes them directly: touching new pages is slow."""
    if not found.fill:
        return {}
    likes, engine = found.scheme.parts(found.shape), device.engine
    layouts = {name: Layout.of(like.shape, like.dtype) for name, like in likes.items() if name not in found.parts}
    if isinstance(engine, HostEngine) and not watchers:
        parts = {name: memory.allocate(device, layout) for name, layout in layouts.items()}
        found.fill({name: engine.to_native(each._storage.buffer, each._layout, True) for name, each in parts.items()})
        return parts
    found.fill(arrays := {name: np.empty(layout.shape, layout.dtype.dtype) for name, layout in layouts.items()})
    return {name: memory.upload(array, device) for name, array in arrays.items()}


@extension(name="ext.quant")
class _Files:
    """Ops, so that they run where the device is."""

    @staticmethod
    def file_index(path: str, device: Device) -> dict[str, Any]:
        """The path of a file, the "stamp" that tells its versions apart, and its "names" and "metadata"."""
        file = _located(Path(path).expanduser()).absolute()
        reader = _open(file)
        stamp = _stamp(reader)
        _readers.put((str(file), *stamp), reader)
        return {"path": str(file), "stamp": stamp, "names": list(reader.names), "metadata": dict(reader.metadata)}

    @staticmethod
    def file_tensor(path: str, stamp: list[int], name: str, dequantize: bool, device: Device) -> DispatchTensor:
        """One tensor of the file that `file_index` described."""
        reader = _readers.get((path, *stamp)) or _readers.put((path, *stamp), _open(Path(path)))
        if _stamp(reader) != list(stamp):
            raise FileError(f"load: {path} has changed since it was opened; load it again")
        found = reader.read(name, dequantize)
        if not isinstance(found, Packed):
            return memory.upload(found, device)
        parts = _filled(found, device) | {part: memory.upload(array, device) for part, array in found.parts.items()}
        try:
            return PackedTensor(found.scheme, parts, found.shape, found.dtype)
        except ShapeError as error:
            raise FileError(f"load: {name!r} in {path} is damaged: {error}") from error


class Weights(Mapping[str, DispatchTensor]):
    """A file's tensors by name. Each look-up reads one to the device; keep the result to use it again.

    >>> ext.quant.save("model.safetensors", {"w": ext.ones(2)}, metadata={"step": "7"})
    >>> weights: ext.quant.Weights = ext.quant.load("model.safetensors")
    >>> list(weights), weights.metadata["step"]
    (['w'], '7')
    """

    def __init__(self, path: str, device: Device, dequantize: bool) -> None:
        self._device, self._dequantize = device, dequantize
        self._index = _Files.file_index(path, device)
        self._names = dict.fromkeys(self._index["names"])
        #: The file's own key-value pairs.
        self.metadata: dict[str, Any] = self._index["metadata"]

    def __getitem__(self, name: str) -> DispatchTensor:
        if name not in self._names:
            raise KeyError(name)
        return _Files.file_tensor(self._index["path"], self._index["stamp"], name, self._dequantize, self._device)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {self._index['path']}, for {self._device}>"


def _path(subject: str, path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise KindMismatch(f"{subject}: the path must be a string or a Path, got {type(path).__name__}")
    return os.fsdecode(path)


def load(path: str | os.PathLike[str], *, device: Device | str | None = None, dequantize: bool = False) -> Weights:
    """Open a .safetensors or .gguf file, an index of shards, the first GGUF shard, or a folder with one model.

    Quantized tensors stay packed, also those that the `quantization_config` in a folder's config.json describes.
    With `dequantize`, the GGUF types that no scheme holds arrive dense instead of being refused.

    >>> ext.quant.save("model.safetensors", {"w": ext.arange(3)})
    >>> ext.quant.load("model.safetensors")["w"].tolist()
    [0, 1, 2]
    """
    return Weights(_path("load", path), lookup.device(device), bool(dequantize))


def save(
    path: str | os.PathLike[str], tensors: Mapping[str, DispatchTensor], *, metadata: Mapping[str, str] | None = None
) -> None:
    """Write dense and quantized tensors as safetensors. The path holds either its old contents or all of the new.

    >>> ext.quant.save("model.safetensors", {"w": ext.quant.quantize(ext.ones((2, 32)), "int8")})
    >>> ext.quant.load("model.safetensors")["w"].scheme.name
    'int8'
    """
    target = Path(_path("save", path)).expanduser()
    if target.suffix.lower() in (".gguf", ".json"):
        raise InvalidArgument(f"save: it writes safetensors, not {target.suffix}; name {target.stem}.safetensors")
    if target.suffix.lower() in _OTHER_FORMATS:
        warnings.warn(f"save: {target} will hold safetensors, which a reader of {target.suffix} rejects", stacklevel=2)
    if not isinstance(tensors, Mapping) or not isinstance(metadata or {}, Mapping):
        raise KindMismatch("save: tensors and metadata must be mappings by name")
    for key, text in (metadata or {}).items():
        if not isinstance(key, str) or not isinstance(text, str):
            raise InvalidArgument(f"save: metadata holds strings only, and {key!r} is {type(text).__name__}")
    found: dict[str, NDArray[Any] | Packed] = {}
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, DispatchTensor):
            raise KindMismatch(f"save: expected tensors by name, and {name!r} is {type(tensor).__name__}")
        if tensor.dtype is dtypes.complex128:
            raise FileError(f"save: {name!r} is complex128, which safetensors lacks; save its real and imaginary parts")
        if isinstance(tensor, PackedTensor) and isinstance(tensor.scheme, Scheme):
            parts = {part: each.numpy() for part, each in tensor.parts.items()}
            found[name] = Packed(tensor.scheme, parts, tensor.shape, tensor.dtype)
        else:
            found[name] = tensor.numpy()
    write(target, found, dict(metadata or {}))

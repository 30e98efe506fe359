"""Safetensors files and their shards, and how a quantized tensor is stored in one.

Format 1: the metadata holds "ext.format": "1", and under "ext.quantized" a JSON object that gives each quantized
tensor's scheme, block, bits, shape and dtype by name. Its parts are the tensors "NAME:values", "NAME:scales" and so on.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ext import dtypes
from ext.errors import ExtError, FileError, InvalidArgument, Unsupported
from ext.quant.files import Packed, library
from ext.quant.schemes import Scheme

FORMAT_VERSION = 1
_VERSION, _QUANTIZED = "ext.format", "ext.quantized"
_MAX_HEADER = 100_000_000  # the format's own limit
# The package cannot hand these to NumPy.
_BYTES = {"F8_E4M3": dtypes.float8_e4m3fn, "F8_E5M2": dtypes.float8_e5m2}


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """The file's table of tensors, and where their data starts."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        table = json.loads(file.read(min(length, _MAX_HEADER)))
    return {name: entry for name, entry in table.items() if name != "__metadata__"}, 8 + length


def _explained(path: Path, error: Exception) -> FileError:
    """The package refuses a short file without saying what is missing."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        (table, start), size = _header(path), path.stat().st_size
        ends = sorted((start + entry["data_offsets"][1], name) for name, entry in table.items())
        for end, name in ends:
            if end > size:
                return FileError(f"load: {path} is cut short: {name!r} ends at byte {end}, and it has {size}")
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            return FileError(f"load: {path} is only a Git LFS pointer; run `git lfs pull`")
    return FileError(f"load: {path} is no readable .safetensors or .gguf file: {error}")


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path
        package = library("safetensors")
        try:
            self._file = package.safe_open(path, framework="numpy")
        except (package.SafetensorError, OSError) as error:
            raise _explained(path, error) from error
        self.metadata = dict(self._file.metadata() or {})
        version = self.metadata.pop(_VERSION, None)
        if version not in (None, str(FORMAT_VERSION)):
            raise FileError(f"load: {path} has format version {version}, and this release reads {FORMAT_VERSION}")
        self._packed: dict[str, Packed] = {}
        owners = {name: name for name in self._file.offset_keys()}
        try:
            for name, entry in json.loads(self.metadata.pop(_QUANTIZED, "{}") if version else "{}").items():
                scheme, shape = Scheme(entry["scheme"], entry["block"], entry["bits"]), tuple(map(int, entry["shape"]))
                self._packed[name] = Packed(scheme, {}, shape, dtypes.as_dtype(entry["dtype"]))
                owners |= {owners[f"{name}:{part}"]: name for part in scheme.parts(shape)}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, ExtError) as error:
            raise FileError(f"load: {path} describes its quantized tensors wrongly: {error!r}") from error
        self.names = list(dict.fromkeys(owners.values()))

    def read(self, name: str) -> NDArray[Any] | Packed:
        packed = self._packed.get(name)
        if packed is None:
            return self._array(name)
        return packed._replace(
            parts={part: self._array(f"{name}:{part}") for part in packed.scheme.parts(packed.shape)}
        )

    def _array(self, name: str) -> NDArray[Any]:
        described = self._file.get_slice(name)
        code = described.get_dtype()
        if code in _BYTES:
            table, start = _header(self.path)
            first, end = table[name]["data_offsets"]
            data = np.fromfile(self.path, np.uint8, end - first, offset=start + first)
            return data.view(_BYTES[code].dtype).reshape(described.get_shape())
        if code == "BF16":
            dtypes.bfloat16.dtype  # noqa: B018  (NumPy knows the name once ml_dtypes is loaded)
        elif code.startswith(("F4", "F6", "F8")):
            raise Unsupported(f"load: {name!r} in {self.path} holds {code}, which is no dtype of ext")
        array: NDArray[Any] = self._file.get_tensor(name)
        return array


class SafetensorsReader:
    """One file, or all that an index names."""

    def __init__(self, path: Path) -> None:
        self.metadata: dict[str, Any] = {}
        listed: Mapping[str, str] = {}
        if path.suffix.lower() == ".json":
            try:
                index = json.loads(path.read_bytes())
                listed, self.metadata = dict(index["weight_map"]), dict(index.get("metadata") or {})
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                raise FileError(f"load: {path} is no index of shards, with a weight_map: {error!r}") from error
            for name, shard in listed.items():
                if not isinstance(shard, str) or Path(shard).name != shard or not (path.parent / shard).is_file():
                    raise FileError(f"load: {path} puts {name!r} in {shard!r}, which is not beside it")
            files = {shard: _File(path.parent / shard) for shard in dict.fromkeys(listed.values())}
        else:
            files = {path.name: _File(path)}
            listed = dict.fromkeys(files[path.name].names, path.name)
        held = {shard: set(file.names) for shard, file in files.items()}
        for name, shard in listed.items():
            if name not in held[shard]:
                raise FileError(f"load: {path} puts {name!r} in {shard}, which does not hold it")
        for file in files.values():
            self.metadata = file.metadata | self.metadata
        self._files = {name: files[shard] for name, shard in listed.items()}
        self.names, self.paths = list(listed), [path, *(file.path for file in files.values())]

    def read(self, name: str, dequantize: bool) -> NDArray[Any] | Packed:
        return self._files[name].read(name)


def write(path: Path, tensors: Mapping[str, NDArray[Any] | Packed], metadata: dict[str, str]) -> None:
    """Write beside the target, and rename."""
    package = library("safetensors")
    arrays: dict[str, Any] = {}
    described: dict[str, dict[str, Any]] = {}
    if taken := metadata.keys() & {_VERSION, _QUANTIZED}:
        raise InvalidArgument(f"save: the metadata key {min(taken)!r} is the format's own")
    for name, tensor in tensors.items():
        parts = {name: tensor}
        if isinstance(tensor, Packed):
            scheme, parts = tensor.scheme, {f"{name}:{part}": array for part, array in tensor.parts.items()}
            described[name] = {"scheme": scheme.name, "block": scheme.block, "bits": scheme.bits}
            described[name] |= {"shape": tensor.shape, "dtype": tensor.dtype.name}
        for key in parts:
            if key == "__metadata__" or key in arrays or (key != name and key in tensors):
                raise InvalidArgument(f"save: the name {key!r} is needed for {name!r}; rename one of them")
        arrays |= parts
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        header = {**metadata, _VERSION: str(FORMAT_VERSION), _QUANTIZED: json.dumps(described)}
        draft.touch(exist_ok=False)
        mode = (target if target.is_file() else draft).stat().st_mode  # the package makes files private
        library("safetensors.numpy").save_file(arrays, draft, header)
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        os.replace(draft, target)
    except (package.SafetensorError, OSError) as error:
        raise FileError(f"save: cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()

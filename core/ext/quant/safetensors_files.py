"""Safetensors files and their shards, and how a quantized tensor is stored in one.

Format 1: the metadata holds "ext.format": "1", and under "ext.quantized" a JSON object that gives each quantized
tensor's scheme, block, bits, shape and dtype by name. Its parts are the tensors "NAME:values", "NAME:scales" and so on.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ext import dtypes
from ext.errors import ExtError, FileError, InvalidArgument, Unsupported
from ext.quant.reading import Packed, ambiguous, library, listed, mapped
from ext.quant.schemes import Scheme

FORMAT_VERSION = 1
_VERSION, _QUANTIZED = "ext.format", "ext.quantized"
_MAX_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    **{
        f"{'UI'[signed]}{bits}": dtypes.integer(bits, signed=signed)
        for bits in (8, 16, 32, 64)
        for signed in (False, True)
    },
    "BOOL": dtypes.as_dtype("bool"),
    "F8_E4M3": dtypes.float8_e4m3fn,
    "F8_E5M2": dtypes.float8_e5m2,
    "F16": dtypes.float16,
    "BF16": dtypes.bfloat16,
    "F32": dtypes.float32,
    "F64": dtypes.float64,
    "C64": dtypes.complex64,
}
_SHARD = re.compile(r"(.*?)(\d+)(?:[-_]of[-_](\d+))?\.safetensors")


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """The file's table of tensors, and where their data starts."""
    with open(path, "rb") as file:
        length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
        if not file.peek(1).lstrip().startswith(b"{"):
            raise ValueError("it has no header")
        if length > min(size - 8, _MAX_HEADER):
            raise FileError(
                f"load: {path} is cut short or damaged: it states a header of {length} bytes, and has {size}"
            )
        table = json.loads(file.read(length))
    return {name: entry for name, entry in table.items() if name != "__metadata__"}, 8 + length


def _explained(path: Path, error: Exception) -> FileError:
    """The package refuses a short file without saying what is missing."""
    try:
        (table, start), size = _header(path), path.stat().st_size
        ends = sorted((start + entry["data_offsets"][1], name) for name, entry in table.items())
        for end, name in ends:
            if end > size:
                return FileError(f"load: {path} is cut short: {name!r} ends at byte {end}, and it has {size}")
    except FileError as short:
        return short
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            return FileError(f"load: {path} is only a Git LFS pointer; run `git lfs pull`")
    return FileError(f"load: {path} is no readable .safetensors or .gguf file: {error}")


def _shards(folder: Path) -> list[Path]:
    """A folder's only file, or its files in order if their names number one whole series."""
    paths = listed(folder, "*.safetensors")
    matches = [match for each in paths if (match := _SHARD.fullmatch(each.name))]
    if len(paths) == 1 and not (matches and matches[0][3]):
        return paths
    numbered = {int(match[2]): folder / match[0] for match in matches}
    if len(numbered) < len(paths) or len({match.group(1, 3) for match in matches}) > 1:
        raise ambiguous(paths)
    if not numbered:
        raise FileError(f"load: {folder} holds no .safetensors file")
    first = min(*numbered, 1)
    wanted = range(first, max(max(numbered) + 1, first + int(matches[0][3] or 0)))
    if (missing := next((number for number in wanted if number not in numbered), None)) is not None:
        if not matches[0][3]:
            raise ambiguous(paths)
        raise FileError(f"load: {folder} lacks shard {missing} of the {int(matches[0][3])} that {paths[0].name} states")
    return [numbered[number] for number in wanted]


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path
        package = library("safetensors")
        try:
            with package.safe_open(path, framework="numpy") as file:  # which checks the whole header
                self.metadata, stored = dict(file.metadata() or {}), file.offset_keys()
            self._table, self._start = _header(path)
        except (package.SafetensorError, OSError, ValueError) as error:
            raise _explained(path, error) from error
        version = self.metadata.pop(_VERSION, None)
        if version not in (None, str(FORMAT_VERSION)):
            raise FileError(f"load: {path} has format version {version}, and this release reads {FORMAT_VERSION}")
        #: Whether `save` wrote it, which stores a tensor under each of its names.
        self.ours = version is not None
        self._packed: dict[str, Packed] = {}
        owners = {name: name for name in stored}
        try:
            for name, entry in json.loads(self.metadata.pop(_QUANTIZED, "{}") if version else "{}").items():
                scheme, shape = Scheme(entry["scheme"], entry["block"], entry["bits"]), tuple(map(int, entry["shape"]))
                self._packed[name] = Packed(scheme, {}, shape, dtypes.as_dtype(entry["dtype"]))
                owners |= {owners[f"{name}:{part}"]: name for part in scheme.parts(shape)}
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, ExtError) as error:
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
        entry = self._table[name]
        if entry["dtype"] not in _DTYPES:
            raise Unsupported(f"load: {name!r} in {self.path} holds {entry['dtype']}, which is no dtype of ext")
        return mapped(self.path, self._start + entry["data_offsets"][0], tuple(entry["shape"]), _DTYPES[entry["dtype"]])


class SafetensorsReader:
    """The tensors of one or more files. `holders` gives the file of each name, and `metadata` is the index's."""

    def __init__(self, path: Path, files: list[_File], holders: dict[str, _File], metadata: dict[str, Any]) -> None:
        for file in files:
            metadata = file.metadata | metadata
        self._places = {name: (file, name) for name, file in holders.items()}
        # `safetensors.torch.save_model` stores tied weights once, and maps each other name to that one in the metadata.
        for alias, name in metadata.items():
            if isinstance(name, str) and name in holders and not holders[name].ours and alias != "format":
                self._places.setdefault(alias, (holders[name], name))
        self.metadata, self.names = metadata, list(self._places)
        self.paths = [each for each in (path, *(file.path for file in files)) if not each.is_dir()]

    @classmethod
    def of_file(cls, path: Path) -> SafetensorsReader:
        """One file, even if it is a shard."""
        file = _File(path)
        return cls(path, [file], dict.fromkeys(file.names, file), {})

    @classmethod
    def of_folder(cls, folder: Path) -> SafetensorsReader:
        """The one file in a folder, or its shards, which have no index."""
        paths = _shards(folder)
        files = [_File(each) for each in paths]
        holders = {name: file for file in files for name in file.names}
        if len(holders) < sum(len(file.names) for file in files):  # numbered checkpoints, not shards
            raise ambiguous(paths)
        return cls(folder, files, holders, {})

    @classmethod
    def of_index(cls, path: Path) -> SafetensorsReader:
        """All that an index names."""
        try:
            index = json.loads(path.read_bytes())
            shards, metadata = dict(index["weight_map"]), dict(index.get("metadata") or {})
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise FileError(f"load: {path} is no index of shards, with a weight_map: {error!r:.200}") from error
        for name, shard in shards.items():
            if not isinstance(shard, str) or Path(shard).name != shard or not os.path.isfile(path.parent / shard):
                raise FileError(f"load: {path} puts {name!r} in {shard!r}, which is not beside it")
        files = {shard: _File(path.parent / shard) for shard in dict.fromkeys(shards.values())}
        held = {shard: set(file.names) for shard, file in files.items()}
        for name, shard in shards.items():
            if name not in held[shard] and files[shard].metadata.get(name) not in held[shard]:
                raise FileError(f"load: {path} puts {name!r} in {shard}, which does not hold it")
        holders = {name: files[shard] for name, shard in shards.items() if name in held[shard]}
        return cls(path, list(files.values()), holders, metadata)

    def read(self, name: str, dequantize: bool) -> NDArray[Any] | Packed:
        file, stored = self._places[name]
        return file.read(stored)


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
    except (package.SafetensorError, OSError, UnicodeError) as error:
        raise FileError(f"save: cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()

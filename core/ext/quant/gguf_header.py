"""Parses a GGUF file's metadata and table of tensors, and checks each stated size before it is used.

The gguf package's reader trusts those sizes, and takes seconds over a vocabulary.
"""

from __future__ import annotations

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ext.errors import FileError, Unsupported
from ext.quant.reading import library, mapped

_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_STRING, _ARRAY = 8, 9
_NUMBERS = {code: np.dtype(f"<{letter}") for code, letter in zip((*range(8), 10, 11, 12), "BbHhIif?Qqd")}
# The fewest bytes that one of each takes.
_STRING_BYTES, _ARRAY_BYTES, _PAIR_BYTES, _TENSOR_BYTES = 8, 12, 13, 24
_MAX_AXES = 64  # NumPy's


class Stored(NamedTuple):
    """A tensor in a file. `kind` is a `gguf.GGMLQuantizationType`, and `rows` is the shape of its bytes."""

    kind: Any
    shape: tuple[int, ...]
    path: Path
    start: int
    rows: tuple[int, ...]

    @property
    def data(self) -> NDArray[np.uint8]:
        """The bytes of each row."""
        return mapped(self.path, self.start, self.rows)


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    """A file's metadata and its tensors. Bytes of text that are not UTF-8 become surrogate escapes."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(path, data).parse()
    except FileError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise FileError(f"load: {path} is no readable .gguf file: {error}") from error


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._size, self._at = path, data, len(data), 0
        self._subject = "its header"

    def parse(self) -> tuple[dict[str, Any], dict[str, Stored]]:
        if self._take(4) != b"GGUF":
            raise ValueError("it does not start with GGUF")
        version = self._integer(_U32)
        if version and not version & 0xFFFF:
            raise Unsupported(f"load: {self._path} is big-endian; convert it with gguf-convert-endian")
        if version not in (2, 3):
            raise ValueError(f"it has version {version}, and this release reads 2 and 3")
        tensor_count, pair_count = self._count("tensors", _TENSOR_BYTES), self._count("keys", _PAIR_BYTES)
        metadata: dict[str, Any] = {}
        for _ in range(pair_count):
            key, code = self._name(metadata), self._integer(_U32)
            items = self._items(code, 1)
            metadata[key] = items if code == _ARRAY else items[0]
        table: dict[str, tuple[tuple[int, ...], int, int]] = {}
        for _ in range(tensor_count):
            name, axes = self._name(table), self._integer(_U32)
            if axes > _MAX_AXES:
                raise ValueError(f"{name!r} states {axes} axes")
            shape = struct.unpack(f"<{axes}Q", self._take(8 * axes))[::-1]
            table[name] = shape, self._integer(_U32), self._integer(_U64)
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError(f"its general.alignment is {alignment!r:.40}, which is no power of two")
        start = self._at + -self._at % alignment
        return metadata, {
            name: self._tensor(name, shape, code, start + at) for name, (shape, code, at) in table.items()
        }

    def _tensor(self, name: str, shape: tuple[int, ...], code: int, start: int) -> Stored:
        gguf = library("gguf")
        if code not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"{name!r} has type {code}, which the installed gguf package does not know")
        kind = gguf.GGMLQuantizationType(code)
        (values, nbytes), (*rows, length) = gguf.GGML_QUANT_SIZES[kind], shape or (1,)
        if length % values:
            raise ValueError(f"{name!r} has rows of {length}, and {kind.name} has blocks of {values}")
        rows.append(length // values * nbytes)
        end = start + math.prod(rows)
        if end > max(self._size, start):
            raise FileError(f"load: {self._path} is cut short: {name!r} ends at byte {end}, and it has {self._size}")
        if end == start:
            np.empty(rows, np.uint8)  # refuses extents that no array can have
        return Stored(kind, shape, self._path, start, tuple(rows))

    def _items(self, code: int, count: int) -> list[Any]:
        """Values of one type. Nested arrays are flattened, as the gguf package does."""
        if code == _STRING:
            return [self._text() for _ in range(count)]
        if code == _ARRAY:
            return [item for _ in range(count) for item in self._array()]
        dtype = self._number(code)
        numbers: list[Any] = np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()
        return numbers

    def _array(self) -> list[Any]:
        code = self._integer(_U32)
        each = {_STRING: _STRING_BYTES, _ARRAY: _ARRAY_BYTES}.get(code) or self._number(code).itemsize
        return self._items(code, self._count("items", each))

    def _number(self, code: int) -> np.dtype[Any]:
        if code not in _NUMBERS:
            raise ValueError(f"{self._subject} has the unknown type {code}")
        return _NUMBERS[code]

    def _name(self, taken: dict[str, Any]) -> str:
        self._subject = "its header"
        name = self._text()
        self._subject = f"{name!r:.200}"
        if name in taken:
            raise ValueError(f"it holds {self._subject} twice")
        return name

    def _text(self) -> str:
        return self._take(self._integer(_U64)).decode("utf-8", "surrogateescape")

    def _count(self, what: str, bytes_each: int) -> int:
        count = self._integer(_U64)
        if self._at + count * bytes_each > self._size:
            raise self._short(f"{count} {what}")
        return count

    def _integer(self, form: struct.Struct) -> int:
        value: int = form.unpack(self._take(form.size))[0]
        return value

    def _take(self, count: int) -> bytes:
        start = self._at
        if start + count > self._size:
            raise self._short(f"{count} bytes")
        self._at += count
        return self._data[start : self._at]

    def _short(self, what: str) -> FileError:
        return FileError(
            f"load: {self._path} is cut short or damaged: {self._subject} needs {what} from byte {self._at} on, "
            f"and the file has {self._size} bytes"
        )

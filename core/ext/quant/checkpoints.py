"""Checkpoints that other libraries have quantized: the tensors that store one matrix load as one quantized tensor."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ext.errors import FileError, KindMismatch, Unsupported
from ext.quant.checkpoint_config import Encoding, encodings_of
from ext.quant.checkpoint_layouts import LAYOUTS, Mismatch
from ext.quant.reading import FileReader, Packed


def _grouped(encodings: Sequence[Encoding], stored: Iterable[str]) -> dict[str, dict[str, str]]:
    """For each name that loads, the stored tensors by their keys in a layout; none if it is stored as it is."""
    layouts = [LAYOUTS[each.layout] for each in encodings]
    separators = {key: layout.separator for layout in layouts for key in (*layout.required, *layout.optional)}
    found: dict[str, dict[str, str]] = {}
    for name in stored:
        key = next((key for key, separator in separators.items() if name.endswith(separator + key)), None)
        if key is None:
            found.setdefault(name, {})
        else:
            prefix = name[: -len(key) - 1]
            found.setdefault(f"{prefix}.weight" if separators[key] == "." else prefix, {})[key] = name
    for name, members in found.items():
        if members.keys() <= {"weight"}:
            members.clear()
        elif not any(_has_layout(each, members) for each in encodings):
            wanted = " or ".join(dict.fromkeys(", ".join(layout.required) for layout in layouts))
            raise FileError(f"{name!r} is stored as {', '.join(members)}, and its quantization needs {wanted}")
    return found


def _has_layout(encoding: Encoding, members: Mapping[str, str]) -> bool:
    layout = LAYOUTS[encoding.layout]
    return {*layout.required} <= members.keys() <= {*layout.required, *layout.optional}


def weight_names(config: Mapping[str, Any], stored: Iterable[str] = ()) -> list[str]:
    """The names that `load` gives to a checkpoint's `stored` tensors, under the contents of its config.json.

    It needs no weights, so it can run before they are downloaded. A quantization that `load` would refuse is refused.

    >>> config = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
    >>> ext.quant.weight_names(config, ["up.qweight", "up.qzeros", "up.scales", "norm.weight"])
    ['up.weight', 'norm.weight']
    """
    names = list(stored) if isinstance(stored, Iterable) and not isinstance(stored, str) else [None]
    if not isinstance(config, Mapping) or not all(isinstance(name, str) for name in names):
        raise KindMismatch("weight_names takes the mapping in a config.json, and the names of the stored tensors")
    return list(_grouped(encodings_of(config), map(str, names)))


class _Checkpoint:
    def __init__(self, stored: FileReader, config: Path, encodings: list[Encoding]) -> None:
        self._stored, self._config, self._encodings = stored, config, encodings
        self._members = _grouped(encodings, stored.names)
        self.paths, self.names, self.metadata = [*stored.paths, config], list(self._members), stored.metadata

    def read(self, name: str, dequantize: bool) -> NDArray[Any] | Packed:
        members, subject = self._members[name], f"load: {name!r} in {self._config.parent}"
        if not members:
            plain = self._stored.read(name, dequantize)
            if name.endswith(".weight") and not isinstance(plain, Packed) and plain.dtype.itemsize == 1:
                raise FileError(f"{subject} is {plain.dtype.name}, and has no scale")
            return plain
        tensors: Any = {key: self._stored.read(stored, dequantize) for key, stored in members.items()}
        if any(isinstance(each, Packed) for each in tensors.values()):
            raise FileError(f"{subject} is quantized twice")
        # A config picks matrices by patterns over the model's classes. The shapes tell the same without the model.
        fitting, reasons = [], []
        for encoding in (each for each in self._encodings if _has_layout(each, members)):
            try:
                fitting.append(LAYOUTS[encoding.layout].convert(tensors, encoding))
            except Mismatch as error:
                reasons.append(str(error))
        if not fitting:
            raise FileError(f"{subject} does not fit the quantization_config: {'; or '.join(dict.fromkeys(reasons))}")
        if len({_meaning(each) for each in fitting}) > 1:
            raise Unsupported(f"{subject} fits both {fitting[0].scheme} and {fitting[-1].scheme}")
        return fitting[0]


def _meaning(tensor: Packed) -> tuple[Any, ...]:
    """What tells two readings of the same tensors apart. A block that covers a row is the same at any size."""
    block = tensor.scheme.block
    return (
        tensor.scheme.name,
        tensor.shape,
        min(block, tensor.shape[-1]) if isinstance(block, int) else tensor.shape[-1],
    )


def as_configured(stored: FileReader, folder: Path) -> FileReader:
    """The tensors as the folder's config.json describes them, if it has one."""
    path = folder / "config.json"
    if not os.path.lexists(path):
        return stored
    remedy = "to load a .safetensors file as it is stored, name that file"
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise FileError(f"load: cannot read {path}: {error}; {remedy}") from error
    try:
        encodings = encodings_of(config if isinstance(config, dict) else {})
        return _Checkpoint(stored, path, encodings) if encodings else stored
    except (FileError, Unsupported) as error:
        raise type(error)(f"load: in {path}, {error}; {remedy}") from error

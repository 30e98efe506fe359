"""Reads the `quantization_config` of a Hugging Face checkpoint, and refuses by name what it does not understand."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ext.errors import FileError, Unsupported


class Encoding(NamedTuple):
    """How some of a checkpoint's matrices are quantized."""

    #: A key of `checkpoint_layouts.LAYOUTS`.
    layout: str
    bits: int
    #: The rows and the columns that share a scale; 0 for all.
    block: tuple[int, int]


def _setting(config: Mapping[str, Any], key: str, default: Any, *known: Any) -> Any:
    value = default if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in known:
        choices = ", ".join(map(repr, known))
        raise Unsupported(f"the quantization has {key}={value!r:.100}, which is not understood; it may be {choices}")
    return known[known.index(value)]


def _extent(value: Any) -> int:
    if type(value) is not int or not -1 <= value < 1 << 30:
        raise ValueError(f"{value!r:.100} is no size of a group")
    return max(value, 0)


def _block(extents: Any) -> tuple[int, int]:
    rows, columns = map(int, extents.split("x")) if isinstance(extents, str) else extents
    return _extent(rows), _extent(columns)


def _gptq(config: Mapping[str, Any]) -> list[Encoding]:
    key = "checkpoint_format" if "checkpoint_format" in config else "format"
    layout = _setting(config, key, "gptq", "gptq", "gptq_v2")
    _setting(config, "is_marlin_format", False, False)
    _setting(config, "pack_dtype", "int32", "int32")
    _setting(config, "rotation", None, None)
    groups = [config, *({**config, **own} for own in (config.get("dynamic") or {}).values())]
    return [
        Encoding(layout, _setting(each, "bits", None, 2, 3, 4, 8), (1, _extent(each["group_size"]))) for each in groups
    ]


def _awq(config: Mapping[str, Any]) -> list[Encoding]:
    for key in ("version", "format", "checkpoint_format"):
        _setting(config, key, "gemm", "gemm")
    if str(config.get("backend")).lower() == "llm-awq":
        raise Unsupported("the quantization has backend='llm-awq', whose packing is not understood")
    return [Encoding("awq", _setting(config, "bits", 4, 4), (1, _extent(config.get("group_size", 128))))]


def _fp8(config: Mapping[str, Any]) -> list[Encoding]:
    block = config.get("weight_block_size")
    return [Encoding("float8", 8, each) for each in ([_block(block)] if block else [(0, 0), (1, 0)])]


#: For each of compressed-tensors' formats and types of number: its layout, and the widths that it may have.
_COMPRESSED = {
    ("pack-quantized", "int"): ("packed", range(1, 9)),
    ("int-quantized", "int"): ("int8", range(1, 9)),
    ("naive-quantized", "int"): ("int8", range(1, 9)),
    ("float-quantized", "float"): ("float8", [8]),
    ("naive-quantized", "float"): ("float8", [8]),
    ("nvfp4-pack-quantized", "float"): ("nvfp4", [4]),
    ("mxfp4-pack-quantized", "float"): ("mxfp4", [4]),
}


def _compressed_tensors(config: Mapping[str, Any]) -> list[Encoding]:
    if config.get("transform_config"):
        raise Unsupported("the quantization has a transform_config, whose rotations are not understood")
    _setting(config.get("sparsity_config") or {}, "format", "dense", "dense")
    found = []
    for group in (config.get("config_groups") or {}).values():
        if not (weights := group["weights"]):
            continue
        stored = _setting(group, "format", config.get("format"), *dict.fromkeys(key[0] for key in _COMPRESSED))
        kind = _setting(weights, "type", "int", *(key[1] for key in _COMPRESSED if key[0] == stored))
        layout, widths = _COMPRESSED[stored, kind]
        size = weights.get("group_size")
        implied = "tensor" if size is None else "channel" if size == -1 else "group"
        strategy = _setting(weights, "strategy", implied, "tensor", "channel", "group", "tensor_group", "block")
        if strategy == "block":
            block = _block(weights["block_structure"])
        else:
            block = (0, 0) if strategy == "tensor" else (1, 0 if strategy == "channel" else _extent(size))
        if not _setting(weights, "symmetric", True, True, *[False] * (kind == "int")):
            layout += " with zeros"
        found.append(Encoding(layout, _setting(weights, "num_bits", 8, *widths), block))
    return found


_METHODS: dict[str, Callable[[Mapping[str, Any]], list[Encoding]]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": lambda config: [Encoding("mxfp4 blocks", 4, (1, 32))],
}


def encodings_of(config: Mapping[str, Any]) -> list[Encoding]:
    """All the encodings that the contents of a config.json allow; none if it describes no quantization."""
    try:
        given = config.get("quantization_config") or config.get("compression_config")
        if not given:
            return []
        return list(dict.fromkeys(_METHODS[_setting(given, "quant_method", None, *_METHODS)](given)))
    except Unsupported:
        raise
    except KeyError as error:
        raise FileError(f"the quantization_config lacks {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise FileError(f"the quantization_config is malformed: {error}") from error

"""Sorts the columns of an act-order tensor by their scales, so that a kernel reads one scale for a run of values."""

from __future__ import annotations

import math
from typing import Any

from ext import lang as kl
from ext import ops
from ext.dispatch.declare import extension, implements
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, IntTensor, QuantizedTensor
from ext.dtypes import int32, uint32
from ext.errors import InvalidArgument, Unsupported
from ext.quant.schemes import Scheme

_SUFFIX = "_act_order"


@extension(name="ext.quant")
class _ActOrder:
    @staticmethod
    def sort_columns(q: QuantizedTensor) -> tuple[QuantizedTensor, IntTensor]:
        """`q[..., columns]` in a plain scheme, and `columns`, for a tensor in a scheme such as "uint4_act_order".

        `linear(take(x, columns, axis=-1), sorted)` equals `linear(x, q)`, and is much faster.

        >>> import json, pathlib
        >>> config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
        >>> _ = pathlib.Path("config.json").write_text(json.dumps({"quantization_config": config}))
        >>> stored = {"a.qweight": ext.zeros((8, 8), ext.int32), "a.qzeros": ext.zeros((2, 1), ext.int32)}
        >>> stored |= {"a.scales": ext.ones((2, 8)), "a.g_idx": ext.arange(64, dtype=ext.int32) % 2}
        >>> ext.quant.save("model.safetensors", stored)
        >>> w, columns = ext.quant.sort_columns(ext.quant.load(".")["a.weight"])
        >>> w.scheme.name, columns[:4].tolist()
        ('uint4', [0, 2, 4, 6])
        """
        raise NotImplementedError


sort_columns = _ActOrder.sort_columns


@kl.kernel
def _gather_codes(words: kl.In, columns: kl.In, out: kl.Out, bits: kl.Const[int]) -> None:
    row, j = kl.global_id(0), kl.global_id(1)
    word, per_word = kl.cast(0, uint32), 32 // bits
    for field in range(min(per_word, columns.shape[0] - j * per_word)):
        k = columns[j * per_word + field]
        word |= (words[row, k // per_word] >> kl.cast(k % per_word * bits, uint32) & (1 << bits) - 1) << field * bits
    out[row, j] = word


@implements(sort_columns, KERNELS)
def _sort_columns(q: Any) -> tuple[DispatchTensor, DispatchTensor]:
    if not q.scheme.name.endswith(_SUFFIX):
        raise InvalidArgument(f"sort_columns: a tensor in {q.scheme} is in order already")
    scheme, length = Scheme(q.scheme.name.removesuffix(_SUFFIX), q.scheme.block), q.shape[-1]
    groups = ops.astype(q.parts["groups"], int32)
    columns, size = ops.astype(ops.argsort(groups), int32), scheme.block if isinstance(scheme.block, int) else length
    if length and not ops.all(ops.take(groups, columns) == ops.arange(length, dtype=int32, device=q.device) // size):
        raise Unsupported(f"sort_columns: the groups do not each have {size} columns")
    words = ops.reshape(q.values, (math.prod(q.shape[:-1]), q.values.shape[-1]))
    out = ops.empty(words.shape, dtype=uint32, device=q.device)
    _gather_codes.launch(words, columns, out, int(scheme.name.removeprefix("uint")), threads=words.shape)
    parts = {"values": ops.reshape(out, q.values.shape), "scales": q.scales, "offsets": q.parts["offsets"]}
    return PackedTensor(scheme, parts, q.shape, q.dtype), columns

"""Einstein summation. `opt_einsum` orders the contractions, and each pair of tensors is one matmul over views."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ext import dtypes
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.errors import DTypeError, InvalidArgument, KindMismatch, ShapeError, attributed
from ext.lang.shortcuts import shortcut
from ext.ops import reductions
from ext.ops.conversion import asarray, astype
from ext.ops.creation import arange
from ext.ops.manipulation import moveaxis, permute_dims, reshape
from ext.ops.products import matmul


class _Term(NamedTuple):
    """A tensor, and a distinct letter for each of its axes."""

    tensor: DispatchTensor
    letters: str

    def by_stride(self, wanted: Any) -> list[str]:
        """Its letters that are in `wanted`, by decreasing stride."""
        strides = dict(zip(self.letters, self.tensor.strides))
        return sorted((each for each in self.letters if each in wanted), key=lambda each: -abs(strides[each]))

    def merging(self, letters: Sequence[str]) -> int:
        """The start of the longest suffix of these letters that can merge into one axis with no copy."""
        steps = dict(zip(self.letters, zip(self.tensor.shape, self.tensor.strides)))
        apart = (k for k in range(1, len(letters)) if steps[letters[k - 1]][1] != math.prod(steps[letters[k]]))
        return max(apart, default=0)

    def arranged(self, axes: Sequence[Sequence[str]]) -> DispatchTensor:
        """The tensor with one axis for each group of letters. A letter that it lacks has length 1."""
        extents = dict(zip(self.letters, self.tensor.shape))
        order = tuple(self.letters.index(each) for group in axes for each in group if each in extents)
        shape = tuple(math.prod(extents.get(each, 1) for each in group) for group in axes)
        return reshape(permute_dims(self.tensor, order), shape)

    def keeping(self, wanted: Any) -> _Term:
        """Summed over all other letters."""
        axes = tuple(k for k, each in enumerate(self.letters) if each not in wanted)
        total = reductions.sum(self.tensor, axis=axes, dtype=self.tensor.dtype) if axes else self.tensor
        return _Term(total, "".join(each for each in self.letters if each in wanted))


def _term(x: DispatchTensor, letters: str, extents: Mapping[str, int]) -> _Term:
    """A tensor with its diagonals taken. An axis of one element that broadcasts is dropped."""
    kept = [k for k, each in enumerate(letters) if x.shape[k] == extents[each]]
    x, letters = reshape(x, tuple(x.shape[k] for k in kept)), "".join(letters[k] for k in kept)
    while twice := next((each for each in letters if letters.count(each) > 1), None):
        along = arange(extents[twice], dtype=dtypes.int32, device=x.device)
        x = moveaxis(x, (letters.index(twice), letters.rindex(twice)), (0, 1))[along, along]
        letters = twice + "".join(letters.replace(twice, "", 1).rsplit(twice, 1))
    return _Term(x, letters)


def _contracted(a: _Term, b: _Term, wanted: str, extents: Mapping[str, int]) -> _Term:
    a, b = a.keeping(wanted + b.letters), b.keeping(wanted + a.letters)
    summed = max(a, b, key=lambda each: each.tensor.size).by_stride(set(a.letters) - set(wanted))
    if not summed:
        letters = "".join(each for each in wanted if each in a.letters + b.letters)
        return _Term(a.arranged(letters) * b.arranged(letters), letters)
    rows, columns = (own.by_stride(set(own.letters) - set(other.letters)) for own, other in ((a, b), (b, a)))
    batch = a.by_stride(set(b.letters) & set(wanted))
    # Axes that cannot merge with no copy join the batch, over which the other tensor broadcasts.
    for own, free in ((a, rows), (b, columns)):
        first = own.merging(free)
        if math.prod(extents[each] for each in free[first:]) >= 64:
            batch += free[:first]
            del free[:first]
    product = matmul(a.arranged([*batch, rows, summed]), b.arranged([*batch, summed, columns]))
    letters = "".join((*batch, *rows, *columns))
    return _Term(reshape(product, tuple(extents[each] for each in letters)), letters)


@functools.lru_cache(maxsize=256)
def _planned(subscripts: str, *shapes: tuple[int, ...]) -> tuple[list[str], str, dict[str, int], list[Sequence[int]]]:
    """Each operand's letters, the result's, their extents, and the positions that each step contracts."""
    import opt_einsum

    try:
        given, result, _ = opt_einsum.parser.parse_einsum_input([subscripts, *shapes], shapes=True)
    except (ValueError, IndexError) as error:
        raise InvalidArgument(f"einsum: {subscripts!r} does not describe tensors of shapes {shapes}: {error}") from None
    terms, extents = given.split(","), dict[str, int]()
    if not (given + result).replace(",", "a").isalnum() and given + result:
        raise InvalidArgument(f"einsum: {subscripts!r} may hold only letters, commas, '...' and one '->'")
    for letters, shape in zip(terms, shapes):
        own = dict(zip(letters, shape))
        if len(letters) != len(shape) or shape != tuple(map(own.get, letters)):
            raise ShapeError(f"einsum: in {subscripts!r}, the term {letters!r} does not fit the shape {shape}")
        for letter, extent in own.items():
            if 1 not in (extent, extents.setdefault(letter, extent)) and extent != extents[letter]:
                raise ShapeError(f"einsum: in {subscripts!r}, {letter!r} is {extents[letter]} long, and also {extent}")
            extents[letter] = extents[letter] if extent == 1 else extent
    sized = [tuple(max(extents[each], 1) for each in letters) for letters in terms]
    return terms, result, extents, opt_einsum.contract_path(f"{given}->{result}", *sized, shapes=True)[0]


def einsum(subscripts: str, /, *operands: Any) -> DispatchTensor:
    """The sum of products that a formula such as "bij,bjk->bik" describes, as in NumPy.

    It takes "...", repeated letters, and a formula with no "->". Several operands are contracted in a cheap order.

    >>> x = ext.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> ext.einsum("ij,kj->ik", x, x).tolist()
    [[5.0, 11.0], [11.0, 25.0]]
    """
    device = next((each.device for each in operands if isinstance(each, DispatchTensor)), None)
    if not isinstance(subscripts, str) or not operands:
        raise KindMismatch(f"einsum takes a formula such as 'ij,jk->ik' and its tensors, got {subscripts!r} first")
    try:
        tensors = [each if isinstance(each, DispatchTensor) else asarray(each, device=device) for each in operands]
        dtype = functools.reduce(dtypes.promote, (each.dtype for each in tensors))
    except (DTypeError, InvalidArgument, KindMismatch) as error:
        raise attributed(error, "einsum") from None
    return _summed(tensors[0], (subscripts, dtype), tensors[1:])


@shortcut
def _summed(head: DispatchTensor, how: tuple[str, DType], rest: list[DispatchTensor]) -> DispatchTensor:
    (subscripts, dtype), tensors = how, [head, *rest]
    letters, result, extents, path = _planned(subscripts, *(each.shape for each in tensors))
    held = dtypes.float32 if dtype is dtypes.bool else dtype
    terms = [_term(astype(x, held, copy=False), own, extents) for x, own in zip(tensors, letters)]
    for step in path:
        first, *others = (terms.pop(position) for position in sorted(step, reverse=True))
        while others:
            other = others.pop()
            wanted = "".join(dict.fromkeys(result + "".join(each.letters for each in (*terms, *others))))
            first = _contracted(other, first, wanted, extents)
        terms.append(first)
    out = terms[0].keeping(result).arranged(result)
    return astype(out, dtype, copy=False)

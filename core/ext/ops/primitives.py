"""The few ops from which all others are built. A backend with a library and no compiler implements only these.

The public ops have checked the arguments, so an implementation need not.
"""

from __future__ import annotations

from ext.dispatch.declare import extension
from ext.dispatch.tensor import DenseTensor, IntTensor, Mut
from ext.dtypes import DType


@extension(name="ext.primitives")
class Primitives:
    """`ext.backend.PRIMITIVES` lists these by id.

    >>> from ext.ops.primitives import Primitives
    >>> Primitives.reduce(ext.ones((2, 3, 1)), "add", ext.float32).tolist()
    [[3.0], [3.0]]
    """

    @staticmethod
    def assign(target: Mut[DenseTensor], source: DenseTensor | complex) -> None:
        """Write a tensor or a Python number to `target`, broadcast, and cast as `kl.cast` does. They do not overlap."""
        raise NotImplementedError

    @staticmethod
    def lanewise(op: str, operands: list[DenseTensor], dtype: DType) -> DenseTensor:
        """One IR instruction on broadcast operands: "select", "bitcast" or one of `opcodes.ARITHMETIC`.

        `dtype` is the result's. Only backends without a compiler need it.
        """
        raise NotImplementedError

    @staticmethod
    def reduce(x: DenseTensor, op: str, dtype: DType) -> DenseTensor:
        """Combine the middle of [outer, n, inner], which is not empty, with "add", "mul", "min" or "max" in `dtype`."""
        raise NotImplementedError

    @staticmethod
    def matrix_product(a: DenseTensor, b: DenseTensor) -> DenseTensor:
        """[..., m, k] @ [..., k, n], with one dtype and one batch shape. Neither is empty."""
        raise NotImplementedError

    @staticmethod
    def gather(x: DenseTensor, index: IntTensor) -> DenseTensor:
        """`out[o, m, i] = x[o, index[o, m, i], i]`, with every index in range."""
        raise NotImplementedError

    @staticmethod
    def scatter(target: Mut[DenseTensor], index: IntTensor, values: DenseTensor) -> None:
        """`target[o, index[o, m, i], i] = values[o, m, i]`. Of several writes to one element, any may win."""
        raise NotImplementedError

    @staticmethod
    def scatter_add(target: Mut[DenseTensor], index: IntTensor, values: DenseTensor) -> None:
        """As `scatter`, adding. The dtype is float32 or float64."""
        raise NotImplementedError


assign = Primitives.assign

"""The kernel language's functions on memory: shared and local arrays, masked and vector access, atomics."""

from __future__ import annotations

import math
from typing import Any

from ext import dtypes
from ext.backend.layout import row_major
from ext.compiler import Node, build
from ext.compiler.arguments import View
from ext.docstrings import with_example
from ext.dtypes import DType
from ext.lang.frontend import values
from ext.lang.frontend.context import current, error
from ext.lang.frontend.functions import Builtin
from ext.lang.frontend.mathematics import check_width
from ext.lang.frontend.small import each_element
from ext.lang.frontend.values import Indexed
from ext.lang.frontend.views import Array, index_of
from ext.lang.threads import groups


def _array(space: str, shape: Any, dtype: Any) -> Array:
    extents = tuple(
        values.static_int(n, f"the size of a {space} array") for n in (shape if isinstance(shape, tuple) else (shape,))
    )
    if any(n < 1 for n in extents):
        raise error(f"a {space} array cannot have the shape {extents}")
    dtype = dtypes.as_dtype(dtype)
    halves = 2 if dtype.is_complex else 1
    memory = Node(space, dtypes.component(dtype), attr=math.prod(extents) * halves)
    zero, *sizes = (build.const(n, current().index) for n in (0, *extents, *(s * halves for s in row_major(extents))))
    return Array(memory, dtype, zero, sizes[: len(extents)], sizes[len(extents) :], "inout")


@Builtin
def shared(shape: Any, dtype: DType) -> Any:
    """An array in shared memory, with a compile-time shape. It is uninitialised.

    >>> @kl.kernel
    ... def reverse(x: kl.In, out: kl.Out):
    ...     i, staged = kl.local_id(), kl.shared(4, ext.float32)
    ...     staged[i] = x[i]
    ...     kl.barrier()
    ...     out[i] = staged[3 - i]
    >>> out = ext.empty(4)
    >>> reverse.launch(ext.arange(4.0), out, groups=1, group=4)
    >>> out.tolist()
    [3.0, 2.0, 1.0, 0.0]
    """
    groups.group_shape("kl.shared")
    return _array("shared", shape, dtype)


@Builtin
def local(shape: Any, dtype: DType) -> Any:
    """A per-thread array, with a compile-time shape. It starts as zeros.

    >>> @kl.kernel
    ... def parities(x: kl.In, out: kl.Out):
    ...     counts = kl.local(2, ext.int32)
    ...     for k in range(x.shape[0]):
    ...         counts[x[k] % 2] += 1
    ...     out[0], out[1] = counts[0], counts[1]
    >>> out = ext.zeros(2, ext.int32)
    >>> parities.launch(ext.arange(5), out, threads=1)
    >>> out.tolist()
    [3, 2]
    """
    array = _array("local", shape, dtype)
    memory, index = array.node.args[0], current().index
    flat = Node("view", memory.dtype, args=(memory, *(build.const(n, index) for n in (0, memory.attr, 1))), attr=False)
    with build.counting(build.const(memory.attr, index)) as position:
        build.emit("store", flat, build.const(0, memory.dtype), position)
    return array


@Builtin
def load(array: Any, index: Any, default: Any = 0, *, width: int = 1, dtype: DType | None = None) -> Any:
    """A masked load: the element at `index`, or a vector of `width` along the last axis.

    Elements that are out of bounds give `default`. Given a `dtype`, plain elements are cast to it, and packed ones are
    decoded to it.

    >>> @kl.kernel
    ... def shift(x: kl.In, out: kl.Out):
    ...     i = kl.global_id()
    ...     out[i] = kl.load(x, i + 1, -1.0)
    >>> out = ext.empty(3)
    >>> shift.launch(ext.arange(3.0), out, threads=3)
    >>> out.tolist()
    [1.0, 2.0, -1.0]
    """
    if isinstance(array, Indexed):
        if check_width(width) > 1:
            raise error("a block kernel loads tiles, so kl.load takes no width there")
        value = array._subscript(index, 0 if default is None else default)
        return value if dtype is None else values.cast(value, dtypes.as_dtype(dtype))
    if not isinstance(array, View):
        raise error(f"kl.load needs an array, got {values.describe(array)}")
    if check_width(width) > 1 and not array.shape:
        raise error("a vector cannot be read from an array with no axes")
    wanted = None if dtype is None else dtypes.as_dtype(dtype)

    def element(at: Any) -> Any:
        return array.load(index_of(array, at), check_width(width), 0 if default is None else default, wanted)

    return each_element(element, index, len(array.shape))


def _writable(name: str, array: Any) -> View:
    if not isinstance(array, View):
        raise error(f"kl.{name} needs an array that can be written, got {values.describe(array)}")
    return array


@Builtin
def store(array: Any, index: Any, value: Any) -> None:
    """A masked store of `array[index] = value`. A write out of bounds is dropped, and is never reported as a mistake.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     kl.store(out, kl.global_id(), 1.0)  # two of the four threads are outside
    >>> out = ext.zeros(2)
    >>> fill.launch(out, threads=4)
    >>> out.tolist()
    [1.0, 1.0]
    """
    if isinstance(array, Indexed):
        array._assign(index, value, "intended")
    else:
        view = _writable("store", array)
        each_element(lambda at, own: view.store(index_of(view, at), own, intended=True), index, len(view.shape), value)


def _atomic(kind: str, doc: str, example: str) -> Builtin:
    def atomic(array: Any, index: Any, value: Any) -> Any:
        if isinstance(array, Indexed):
            return array._assign(index, value, kind)
        view = _writable(f"atomic_{kind}", array)
        return each_element(lambda at, own: view.atomic(kind, index_of(view, at), own), index, len(view.shape), value)

    atomic.__name__ = atomic.__qualname__ = f"atomic_{kind}"
    atomic.__doc__ = with_example(
        f"{doc} in one step, and return what it held.",
        f"@kl.kernel\ndef update(x: kl.InOut):\n    kl.atomic_{kind}(x, kl.global_id(), 6)",
        "x = ext.asarray([3, 12], dtype=ext.int32)",
        "update.launch(x, threads=2)",
        "x.tolist()",
        example,
    )
    return Builtin(atomic)


atomic_add = _atomic("add", "Add to an element", "[9, 18]")
atomic_min = _atomic("min", "Lower an element to at most `value`", "[3, 6]")
atomic_max = _atomic("max", "Raise an element to at least `value`", "[6, 12]")
atomic_and = _atomic("and", "Clear the bits of an element that `value` lacks", "[2, 4]")
atomic_or = _atomic("or", "Set bits of an element", "[7, 14]")
atomic_xor = _atomic("xor", "Flip bits of an element", "[5, 10]")
atomic_exchange = _atomic("exchange", "Replace an element", "[6, 6]")


@Builtin
def atomic_compare_exchange(array: Any, index: Any, expected: Any, value: Any) -> Any:
    """Atomically replace an element if it has the bits of `expected`, and return its old value.

    >>> @kl.kernel
    ... def replace(out: kl.InOut):
    ...     kl.atomic_compare_exchange(out, kl.global_id(), 1, 9)
    >>> out = ext.arange(3, dtype=ext.int32)
    >>> replace.launch(out, threads=3)
    >>> out.tolist()
    [0, 9, 2]
    """
    return _writable("atomic_compare_exchange", array).atomic(
        "compare_exchange", index_of(array, index), value, expected
    )

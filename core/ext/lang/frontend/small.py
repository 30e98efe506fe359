"""Small vectors and matrices, for geometry. Each element is a scalar in one thread."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

import attrs

from ext.lang.frontend import operators, values
from ext.lang.frontend.context import error
from ext.lang.frontend.functions import Builtin
from ext.lang.frontend.operators import operate
from ext.lang.frontend.values import Aggregate, Complex, Indexed

MOST_ELEMENTS = 16  # along one axis
_times, _minus = partial(operate, "mul"), partial(operate, "sub")


@attrs.frozen
class _Shape:
    extents: tuple[int, ...]


class Small(Aggregate, Indexed):
    """A vector or a matrix. Operators and maths functions work on each element, and broadcast as in NumPy."""

    @classmethod
    def _make(cls, items: Iterable[Any]) -> Small:
        return tuple.__new__(cls, items)

    @classmethod
    def _of(cls, shape: Sequence[int], element: Callable[..., Any]) -> Small:
        """Build one whose element at each position is `element(*position)`."""
        places = itertools.product(*map(range, shape))
        return cls._make((_Shape(tuple(shape)), tuple(element(*place) for place in places)))

    @property
    def shape(self) -> tuple[int, ...]:
        """Its extents."""
        return self[0].extents  # type: ignore[no-any-return]

    @property
    def dtype(self) -> Any:
        """The type that its elements promote to."""
        return values.common(self[1]).dtype

    @property
    def T(self) -> Small:
        """Its transpose."""
        return self._of(self.shape[::-1], lambda *place: self._at(*place[::-1]))

    x, y, z = (property(lambda self, k=k: self._subscript(k)) for k in range(3))  # type: ignore[misc]

    def sum(self) -> Any:
        """The sum of all its elements."""
        return _total(self[1])

    def trace(self) -> Any:
        """The sum of a square matrix's diagonal."""
        return _total(self._at(k, k) for k in range(self._side("trace", MOST_ELEMENTS)))

    def det(self) -> Any:
        """The determinant of a matrix of up to 4 x 4."""
        return _total(_times(self._at(0, k), self._cofactor(0, k)) for k in range(self._side("det", 4)))

    def inv(self) -> Small:
        """The inverse of a matrix of up to 4 x 4, by cofactors."""
        self._side("inv", 4)
        scale = operate("div", 1, self.det())
        return self._of(self.shape, lambda i, j: _times(self._cofactor(j, i), scale))

    def _side(self, name: str, most: int) -> int:
        if len(self.shape) != 2 or self.shape[0] != self.shape[1] or self.shape[0] > most:
            raise error(f"{name} needs a square matrix of up to {most} rows, got {self._describe()}")
        return self.shape[0]

    def _cofactor(self, row: int, column: int) -> Any:
        if self.shape[0] == 1:
            return 1
        minor = self._of([n - 1 for n in self.shape], lambda i, j: self._at(i + (i >= row), j + (j >= column))).det()
        return operate("neg", minor) if (row + column) % 2 else minor

    def _at(self, *place: int) -> Any:
        """An element. As in broadcasting, extra leading axes and axes of one element are ignored."""
        position = 0
        for at, extent in zip(place[len(place) - len(self.shape) :], self.shape):
            position = position * extent + at % extent
        return self[1][position]

    def _describe(self) -> str:
        return f"a {self.shape[0]}-vector" if len(self.shape) == 1 else "a {}x{} matrix".format(*self.shape)

    def _rows(self) -> Sequence[Any]:
        if len(self.shape) == 1:
            return self[1]  # type: ignore[no-any-return]
        return [self._of(self.shape[1:], partial(self._at, row)) for row in range(self.shape[0])]

    def _subscript(self, key: Any, default: Any = None) -> Any:
        first, *rest = key if type(key) is tuple and key else (key,)
        if len(rest) >= len(self.shape):
            raise error(f"{self._describe()} has too few axes for {len(rest) + 1} indices")
        rows = tuple(row._subscript(*rest) for row in self._rows()) if rest else tuple(self._rows())
        if not values.is_static(first):
            return operators.lane(rows, first)
        try:
            found = rows[first]
        except (IndexError, TypeError):
            raise error(f"cannot index {self._describe()} with {values.describe(first)}") from None
        return small(found) if isinstance(first, slice) else found

    def _assign(self, key: Any, value: Any, how: str = "store") -> None:
        raise error(f"{self._describe()} is immutable; make a new one, or keep the elements in a kl.local")

    def lift(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        given = [small(each) if _is_sequence(each) else each for each in operands]
        shapes = [each.shape for each in given if isinstance(each, Small)]
        columns = [set(column) - {1} for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)]
        if any(len(column) > 1 for column in columns):
            raise error(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
        shape = [max(column, default=1) for column in reversed(columns)]
        return self._of(shape, lambda *at: function(*(x._at(*at) if isinstance(x, Small) else x for x in given)))

    def _matmul(self, a: Any, b: Any) -> Any:
        a, b = small(a), small(b)
        if a.shape[-1] != b.shape[0]:
            raise error(f"@ cannot multiply {a._describe()} by {b._describe()}")
        shape, split = (*a.shape[:-1], *b.shape[1:]), len(a.shape) - 1

        def element(*at: int) -> Any:
            return _total(_times(a._at(*at[:split], k), b._at(k, *at[split:])) for k in range(b.shape[0]))

        return self._of(shape, element) if shape else element()

    @classmethod
    def common_layout(cls, layouts: Sequence[Any]) -> Any:
        if any(each != layouts[0] for each in layouts):
            raise error("vectors or matrices of different shapes")
        return layouts[0]

    def arranged(self, layout: Any) -> Small:
        return self


def _total(terms: Iterable[Any]) -> Any:
    return reduce(partial(operate, "add"), terms)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple) and not isinstance(value, Complex)


def small(value: Any) -> Small:
    """A vector from a tuple of numbers, or a matrix from a tuple of rows."""
    if isinstance(value, Small):
        return value
    if not _is_sequence(value) or not 0 < len(value) <= MOST_ELEMENTS:
        raise error(f"expected a small vector or matrix, got {values.describe(value)}")
    if not any(map(_is_sequence, value)):
        values.common(value)
        return Small._of((len(value),), value.__getitem__)
    rows = list(map(small, value))
    if any(row.shape != rows[0].shape[:1] for row in rows):
        raise error("a matrix's rows must be vectors of one length")
    return Small._of((len(rows), *rows[0].shape), lambda i, j: rows[i]._at(j))


def _made(name: str, shape: tuple[int, ...], items: tuple[Any, ...]) -> Small:
    given = items[0] if len(items) == 1 else items or 0.0
    if values.is_real(given):
        return Small._of(shape, lambda *_: given)
    found = small(given)
    if found.shape not in (shape, (math.prod(shape),)):
        raise error(f"kl.{name} needs one number, or elements of the shape {shape}; got {found._describe()}")
    return Small._make((_Shape(shape), found[1]))


@Builtin
def vec3(*elements: Any) -> Any:
    """A vector of three numbers, or of one number three times. `x[i, :3]` reads one from a tensor.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[:3] = kl.vec3(1.0, 2.0, 3.0) * 2
    >>> out = ext.zeros(3)
    >>> fill.launch(out, threads=1)
    >>> out.tolist()
    [2.0, 4.0, 6.0]
    """
    return _made("vec3", (3,), elements)


@Builtin
def mat3(*rows: Any) -> Any:
    """A 3x3 matrix of three rows, of nine numbers, or of one number. `x[i, :3, :3]` reads one from a tensor.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[0] = kl.mat3((2.0, 0.0, 0.0), (0.0, 3.0, 0.0), (0.0, 0.0, 4.0)).det()
    >>> out = ext.zeros(1)
    >>> fill.launch(out, threads=1)
    >>> out.tolist()
    [24.0]
    """
    return _made("mat3", (3, 3), rows)


def _pair(name: str, a: Any, b: Any, shape: tuple[int, ...] | None = None) -> tuple[Small, Small]:
    a, b = small(a), small(b)
    if a.shape != b.shape or len(a.shape) != 1 or shape not in (None, a.shape):
        wanted = "3-vectors" if shape else "vectors of one length"
        raise error(f"kl.{name} needs two {wanted}, got {a._describe()} and {b._describe()}")
    return a, b


@Builtin
def dot(a: Any, b: Any) -> Any:
    """The dot product of two small vectors.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[0] = kl.dot(kl.vec3(1.0, 2.0, 3.0), kl.vec3(2.0))
    >>> out = ext.zeros(1)
    >>> fill.launch(out, threads=1)
    >>> out.tolist()
    [12.0]
    """
    return operate("matmul", *_pair("dot", a, b))


@Builtin
def cross(a: Any, b: Any) -> Any:
    """The cross product of two 3-vectors.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[:3] = kl.cross(kl.vec3(1.0, 0.0, 0.0), kl.vec3(0.0, 1.0, 0.0))
    >>> out = ext.zeros(3)
    >>> fill.launch(out, threads=1)
    >>> out.tolist()
    [0.0, 0.0, 1.0]
    """
    u, v = _pair("cross", a, b, (3,))
    return Small._of((3,), lambda k: _minus(_times(u._at(k + 1), v._at(k + 2)), _times(u._at(k + 2), v._at(k + 1))))


@Builtin
def outer(a: Any, b: Any) -> Any:
    """The matrix of the products of two small vectors' elements.

    >>> @kl.kernel
    ... def fill(x: kl.In, out: kl.Out):
    ...     out[:2, :2] = kl.outer(x[:2], x[:2])
    >>> out = ext.zeros((2, 2))
    >>> fill.launch(ext.asarray([1.0, 3.0]), out, threads=1)
    >>> out.tolist()
    [[1.0, 3.0], [3.0, 9.0]]
    """
    u, v = small(a), small(b)
    if len(u.shape) + len(v.shape) != 2:
        raise error(f"kl.outer needs two vectors, got {u._describe()} and {v._describe()}")
    return Small._of((*u.shape, *v.shape), lambda i, j: _times(u._at(i), v._at(j)))


@Builtin
def norm(a: Any) -> Any:
    """A small vector's length, or a matrix's Frobenius norm. Its gradient at zero is zero.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[0] = kl.norm(kl.vec3(2.0, 3.0, 6.0))
    >>> out = ext.zeros(1)
    >>> fill.launch(out, threads=1)
    >>> out.tolist()
    [7.0]
    """
    square = _total(_times(each, each) for each in small(a)[1])
    return operators.select(operate("eq", square, 0), 0, operate("sqrt", square))


def places(key: Any, rank: int, value: Any = None) -> Small | None:
    """Expand an array subscript that names several elements into one subscript for each. None if it names only one.

    A slice needs a constant length. When a vector or a matrix is written, the length and the last axes may be omitted.
    """
    items, given = list(key if type(key) is tuple else (key,)), value.shape if isinstance(value, Small) else ()
    if len(items) + len(given) == rank and not any(isinstance(item, slice) for item in items):
        items += [slice(None)] * len(given)
    sliced = [k for k, item in enumerate(items) if isinstance(item, slice)]
    if not sliced:
        if given:
            raise error(f"{values.describe(value)} does not fit one element; write x[i, :] = ...")
        return None
    lengths = dict(zip(reversed(sliced), reversed(given)))
    spans = [_span(items[k], lengths.get(k)) for k in sliced]
    if len(spans) > 2:
        raise error("a subscript in a thread kernel has at most two slices")

    def subscript(*at: int) -> Any:
        chosen = {k: span[n] for k, span, n in zip(sliced, spans, at)}
        return tuple(chosen.get(k, item) for k, item in enumerate(items))

    return Small._of([len(span) for span in spans], subscript)


def _span(item: slice, length: int | None) -> range:
    start, step = 0 if item.start is None else item.start, 1 if item.step is None else item.step
    stop = start + length * step if item.stop is None and length and values.is_static((start, step)) else item.stop
    if not all(type(each) is int for each in (start, stop, step)) or start < 0 or step < 1:
        raise error(
            "a slice in a thread kernel needs constant bounds, as in x[i, :3]; "
            "read a SIMD vector with kl.load(x, index, width=)"
        )
    if not 0 < len(span := range(start, stop, step)) <= MOST_ELEMENTS:
        raise error(f"a slice in a thread kernel has from 1 to {MOST_ELEMENTS} elements, got {len(span)}")
    return span


def each_element(access: Callable[..., Any], key: Any, rank: int, *value: Any) -> Any:
    """Call `access(subscript, *value)` for each element that the subscript names."""
    keys = places(key, rank, *value)
    if keys is None:
        return access(key, *value)
    given = [small(each) if _is_sequence(each) else each for each in value]
    found = keys.lift(access, [keys, *given])
    if found.shape != keys.shape:
        raise error(f"{values.describe(given[0])} does not fit the place of {keys._describe()}")
    return found

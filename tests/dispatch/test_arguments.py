import asyncio
import inspect
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional, Union

import numpy as np
import pytest

import ext
from ext import BoolTensor, DispatchTensor, FloatTensor, IntTensor, QuantizedTensor
from ext.errors import DeviceMismatch, InvalidArgument, KindMismatch, NoGradient


@ext.struct
class Dense:
    values: FloatTensor


@ext.struct
class Sparse:
    values: FloatTensor
    indices: IntTensor
    label: str = "sparse"


@ext.struct
class Empty:
    pass


@ext.struct
class Tree:
    leaf: "FloatTensor | None"
    children: "list[Tree]"


Operand = Dense | Sparse | Empty
Nest = Union[FloatTensor, list["Nest"], dict[str, "Nest"]]  # noqa: UP007


def floats(*values, device="cpu"):
    return ext.asarray(list(values), dtype=ext.float32, device=device)


def seen_by_native(annotation, value, backend="cpu"):
    """What an implementation for a backend is given for a parameter of this type."""
    seen = []

    @ext.extension
    class Probe:
        @staticmethod
        def op(anchor: FloatTensor, value: annotation) -> int: ...

    @ext.implements(Probe.op, backend)
    def _(anchor, value):
        seen.append(value)
        return 1

    assert Probe.op(floats(0, device=backend), value) == 1
    return seen[0]


def test_a_native_implementation_gets_arrays_in_every_container():
    x, index = floats(1, 2), ext.asarray([0, 1])
    annotation = dict[str, tuple[list[Operand], Optional[FloatTensor], int]]  # noqa: UP045
    got = seen_by_native(annotation, {"a": ([Dense(x), Sparse(x, index), Empty()], x, 7), "b": ([], None, 8)})
    (dense, sparse, empty), optional, number = got["a"]
    assert [type(each) for each in (dense, sparse, empty)] == [Dense, Sparse, Empty]
    assert all(type(array) is np.ndarray for array in (dense.values, sparse.values, sparse.indices, optional))
    assert (sparse.indices.tolist(), sparse.label, number, got["b"]) == ([0, 1], "sparse", 7, ([], None, 8))


def test_structs_nest_to_any_depth():
    tree = Tree(floats(5), [])
    for _ in range(60):
        tree = Tree(None, [tree])
    got = seen_by_native(Tree, tree)
    for _ in range(60):
        (got,) = got.children
    assert got.leaf.tolist() == [5]


def test_an_alias_may_contain_itself():
    got = seen_by_native(Nest, [{"a": [floats(1)]}, floats(2)])
    assert [got[0]["a"][0].tolist(), got[1].tolist()] == [[1], [2]]


@pytest.mark.parametrize("annotation", [Sequence[FloatTensor], tuple[FloatTensor, ...], list[DispatchTensor]])
def test_a_sequence_keeps_its_type(annotation):
    class Pair(NamedTuple):
        a: object
        b: object

    got = seen_by_native(annotation, Pair(floats(1), floats(2)))
    assert type(got) is Pair and got.b.tolist() == [2]


@pytest.mark.parametrize("annotation", [object, list[int], np.ndarray, Mapping[str, float], inspect.Parameter.empty])
def test_anything_else_passes_through_untouched(annotation):
    for value in ([1, 2], np.arange(3), {"a": object()}, None, floats(1)):
        assert seen_by_native(annotation, value) is value


def test_a_tracked_tensor_cannot_slip_through_as_a_plain_value():
    x, cycle = floats(1).track(), []
    for annotation, value in ((int, x), (object, x), (dict, {"w": [x]}), (list[object], [Dense(x)])):
        with pytest.raises(KindMismatch, match="value holds a tracked tensor"):
            seen_by_native(annotation, value)
    cycle.append(cycle)
    assert seen_by_native(list, cycle) is cycle


def test_a_quantized_tensor_arrives_still_packed(device):
    q = ext.quant.quantize(floats(1, -1, 2, -2, 7, -7, 0, 3, device=device), "int4", block=8)
    got = seen_by_native(QuantizedTensor, q, device.backend)
    assert (q.kind, got.scheme.name, got.shape) == ("quantized", "int4", (8,))
    assert (got.values.tolist(), got.scales.tolist()) == ([0x3097E2F1], [1])


def test_a_native_implementation_cannot_write_an_unmarked_argument():
    assert not seen_by_native(FloatTensor, floats(1)).flags.writeable
    assert seen_by_native(ext.Mut[FloatTensor], floats(1)).flags.writeable


def test_keywords_defaults_and_variadics_reach_the_implementation():
    @ext.extension
    class Ops:
        @staticmethod
        def op(
            x: "FloatTensor", /, scale: float = 2.0, *rest: "ext.FloatTensor", bias: FloatTensor = None, **named: Dense
        ) -> "FloatTensor":
            """Docs."""

    @ext.implements(Ops.op, "cpu")
    def _(x, scale, *rest, bias, engine, **named):
        assert engine is ext.device("cpu").engine
        return x * scale + sum(rest) + (0 if bias is None else bias) + sum(each.values for each in named.values())

    x = floats(1)
    assert [Ops.op(x).item(), Ops.op(x, scale=3).item(), Ops.op(x, 1, x, x, bias=x, more=Dense(x)).item()] == [2, 3, 5]
    assert (Ops.op.__name__, Ops.op.__doc__) == ("op", "Docs.")
    assert list(inspect.signature(Ops.op).parameters) == ["x", "scale", "rest", "bias", "named"]
    with pytest.raises(TypeError, match=r"Ops\.op"):
        Ops.op(x=x)


def test_string_annotations_see_local_names():
    @ext.struct
    class Local:
        value: "FloatTensor"

    @ext.extension
    class Ops:
        @staticmethod
        def op(given: "Local") -> "Local":
            return Local(given.value + 1)

    assert Ops.op(Local(floats(1))).value.item() == 2


@ext.extension
class Early:
    @staticmethod
    def op(given: "Late") -> FloatTensor:
        return given.value + 1


@ext.struct
class Late:
    value: FloatTensor


def test_an_annotation_may_name_a_struct_that_is_defined_later():
    assert Early.op(Late(floats(1))).item() == 2


@ext.extension
class Mixed:
    @staticmethod
    def split(x: FloatTensor) -> tuple[Sparse, BoolTensor, int, np.ndarray]: ...

    @staticmethod
    def where(first: Operand, mask: BoolTensor | None = None, second: Operand = Empty()) -> str: ...  # noqa: B008

    @staticmethod
    def scale(target: ext.Mut[FloatTensor], by: float) -> None: ...


@ext.implements(Mixed.split, "cpu")
def _(x):
    return Sparse(x[x > 0], np.flatnonzero(x > 0), "positive"), x > 0, 3, np.arange(2)


@ext.implements(Mixed.scale, "cpu", contiguous=True)
def _(target, by):
    assert target.flags.c_contiguous
    target *= by


@ext.implements(Mixed.where, "cpu")
def _(first, mask, second):
    return "cpu"


@ext.implements(Mixed.where, "ndarray")
def _(first, mask, second):
    return "ndarray"


def test_a_result_mixes_structs_tensors_and_plain_values():
    sparse, mask, number, array = Mixed.split(floats(-1, 2, 3))
    assert (sparse.values.numpy().tolist(), sparse.indices.kind, sparse.label) == ([2, 3], "int", "positive")
    assert (mask.kind, mask.device.backend, number, type(array)) == ("bool", "cpu", 3, np.ndarray)


def test_a_variant_with_no_tensor_defers_to_the_next_argument(device):
    assert Mixed.where(Empty(), second=Dense(floats(1, device=device))) == device.backend
    assert Mixed.where(Empty(), floats(1, device=device) > 0) == device.backend
    with pytest.raises(KindMismatch, match="no argument holds a tensor"):
        Mixed.where(Empty())


def test_two_devices_are_refused_with_both_names_and_the_first_float_leads():
    with pytest.raises(DeviceMismatch, match=r"Mixed.where: second.values is on cpu:0 and mask is on ndarray:0"):
        Mixed.where(Empty(), floats(1, device="ndarray") > 0, Dense(floats(1)))
    with pytest.raises(DeviceMismatch, match="x1 is on cpu:0 and x2 is on ndarray:0"):
        floats(1) + floats(1, device="ndarray")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: Dense(ext.asarray([1])), r"first.values must be a tensor of kind float, got a tensor of kind int"),
        (lambda: Sparse(floats(1), floats(1)), r"first.indices must be a tensor of kind int"),
        (lambda: Dense(np.ones(1)), r"got ndarray; convert it with ext.asarray"),
        (lambda: Dense(ext.quant.quantize(floats(1), "int8")), r"kind quantized.*dequantize"),
        (lambda: floats(1), r"first must be Dense, or Sparse, or Empty"),
    ],
)
def test_the_wrong_kind_is_refused_with_its_place(value, message):
    with pytest.raises(KindMismatch, match=message):
        Mixed.where(value())


def test_complex_counts_as_float():
    assert Mixed.where(Dense(ext.asarray([1j]))) == "cpu"


def test_a_written_argument_is_compacted_and_written_back():
    x = floats(1, 2, 3, 4)
    assert Mixed.scale(x[::2], 10) is None
    assert x.numpy().tolist() == [10, 2, 30, 4]
    with pytest.raises(NoGradient, match="target is tracked"):
        Mixed.scale(x.track(), 2)
    with pytest.raises(InvalidArgument, match="broadcast"):
        Mixed.scale(ext.broadcast_to(x, (2, 4)), 2)


@pytest.mark.parametrize("backend", ["cpu", ext.KERNELS])
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x[::-1]])
def test_only_a_view_op_returns_an_alias(backend, alias):
    for views in (False, True):

        @ext.extension(views=views)
        class Ops:
            @staticmethod
            def op(x: FloatTensor) -> FloatTensor: ...

        ext.implements(Ops.op, backend)(alias)
        x = floats(1, 2)
        Ops.op(x)[:] = 9
        assert x.numpy().tolist() == ([9, 9] if views else [1, 2])


def test_one_array_returned_twice_becomes_two_tensors():
    @ext.extension
    class Ops:
        @staticmethod
        def op(x: FloatTensor) -> tuple[FloatTensor, FloatTensor]: ...

    ext.implements(Ops.op, "cpu")(lambda x: (x + 1,) * 2)
    a, b = Ops.op(floats(1))
    a[0] = 9
    assert b.item() == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda x: np.asfortranarray(x * 1),
        lambda x: (x * 1).T.copy().T,
        lambda x: np.flip(np.flip(x).copy()),
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape),
        lambda x: np.pad(x, 1)[1:-1, 1:-1],
    ],
)
def test_a_native_result_may_have_any_layout(make, device):
    @ext.extension
    class Ops:
        @staticmethod
        def op(x: FloatTensor) -> FloatTensor: ...

    ext.implements(Ops.op, device.backend)(make)
    data = np.arange(6, dtype=np.float32).reshape(2, 3)
    for _ in range(2):
        result = Ops.op(ext.asarray(data, device=device))
        np.testing.assert_array_equal(result.numpy(), data)
        np.testing.assert_allclose(
            ext.nn.softmax(result).numpy(), np.exp(data) / np.exp(data).sum(1, keepdims=True), 1e-6
        )


@pytest.mark.parametrize(
    ("backend", "wrong", "error"),
    [
        ("cpu", lambda x: x.astype(int), KindMismatch),
        ("cpu", lambda x: [1.0], KindMismatch),
        ("cpu", lambda x: None, KindMismatch),
        (ext.KERNELS, lambda x: x > 0, KindMismatch),
        (ext.KERNELS, lambda x: floats(1, device="ndarray"), DeviceMismatch),
    ],
)
def test_a_wrong_result_is_refused(backend, wrong, error):
    @ext.extension
    class Ops:
        @staticmethod
        def op(x: FloatTensor) -> FloatTensor: ...

    ext.implements(Ops.op, backend)(wrong)
    with pytest.raises(error, match=r"Ops\.op.*result"):
        Ops.op(floats(1))


def test_async_ops_run_decline_and_have_gradients(device):
    @ext.extension(autodiff=True)
    class Ops:
        @staticmethod
        async def cube(x: FloatTensor) -> FloatTensor:
            await asyncio.sleep(0)
            return x * x * x

        @staticmethod
        async def square(x: FloatTensor) -> tuple[FloatTensor, int]: ...

    @ext.implements(Ops.cube, device.backend)
    async def _(x):
        return NotImplemented

    @ext.implements(Ops.square, device.backend)
    async def _(x):
        await asyncio.sleep(0)
        return x * x, 5

    @ext.backward(Ops.square)
    def _(grad, x):
        return {"x": 2 * x * grad[0]}

    async def main(x):
        cube, (square, five) = await asyncio.gather(Ops.cube(x), Ops.square(x))
        return cube + square * five

    x = floats(2, device=device)
    assert inspect.iscoroutinefunction(Ops.cube)
    assert asyncio.run(main(x)).item() == 28
    x = x.track()
    assert ext.gradients(asyncio.run(main(x)))[x].item() == 32

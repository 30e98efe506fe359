import itertools
import warnings

import numpy as np
import pytest

import ext
from ext import FloatTensor, IntTensor
from ext import lang as kl
from ext.dispatch import declare
from ext.dispatch.placeholders import is_placeholder
from ext.errors import BackendUnavailable, NoGradient, SpecError, Unsupported


def one(device="cpu"):
    return ext.ones(1, device=device)


def declared(*backends, **options):
    @ext.extension(*backends, **options)
    class Ops:
        @staticmethod
        def op(x: FloatTensor, k: int = 0) -> FloatTensor:
            return x + 100

    return Ops.op


def test_the_first_implementation_that_does_not_decline_serves_a_call():
    op = declared()
    assert op(one()).item() == 101
    ext.implements(op, ext.KERNELS)(lambda x, k: x + 10 if k < 2 else NotImplemented)
    assert op(one()).item() == 11
    ext.implements(op, "flex")(lambda x, k: x + 1 if k < 1 else NotImplemented)
    assert [op(one(), k).item() for k in range(3)] == [2, 11, 101]
    assert op(one("ndarray")).item() == 11


def test_the_tracked_key_tries_an_implementation_then_the_rule_then_the_default():
    op, x = declared(autodiff=True), one().track()

    def slope(k=0):
        return ext.gradients(op(x, k))[x].item()

    assert slope() == 1
    ext.backward(op)(lambda grad: {"x": 5 * grad})
    assert slope() == 5
    ext.implements(op, "cpu", autodiff=True)(lambda x, k: NotImplemented if k else x * 7)
    assert [slope(0), slope(1)] == [7, 5]


@pytest.mark.parametrize("listed", list(itertools.permutations(["ndarray", "cpu", "cuda", "meta"])))
def test_a_tracked_float_only_op_works_on_every_listed_backend_in_every_order(listed):
    @ext.extension(*listed, autodiff=True)
    class Ops:
        @staticmethod
        def by_default(x: FloatTensor) -> FloatTensor:
            return x + x

        @staticmethod
        def by_rule(x: FloatTensor) -> FloatTensor: ...

    ext.backward(Ops.by_rule)(lambda grad: {"x": 2 * grad})
    hosts = [name for name in listed if name in ("ndarray", "cpu")]
    for name in hosts:
        ext.implements(Ops.by_rule, name)(lambda x: x + x)
    for name, op in itertools.product(hosts, (Ops.by_default, Ops.by_rule)):
        x = ext.asarray([1.0, 2.0, 3.0], device=name).track()
        y = op(x)
        assert (y.device.backend, y.numpy().tolist()) == (name, [2, 4, 6])
        assert ext.gradients(ext.sum(y))[x].numpy().tolist() == [2, 2, 2]


def test_an_unlisted_backend_is_refused_with_where_the_op_runs():
    op = declared("cuda", "ndarray", autodiff=True)
    for x in (one(), one().track()):
        with pytest.raises(Unsupported, match=r"Ops\.op is not declared for cpu; it runs on cuda, ndarray"):
            op(x)
    with pytest.raises(SpecError, match="not cpu"):
        ext.implements(op, "cpu")(lambda x, k: x)


@pytest.mark.parametrize("docstring", ["", '"""Text."""'])
@pytest.mark.parametrize(
    ("body", "empty"),
    [
        *((body, True) for body in ("...", "pass", "return", "return ...", "raise NotImplementedError(free)")),
        *((body, False) for body in ("x[...] = 0", "return x", "return 0", "return free", "x.f()", "raise KeyError")),
        ("if x: raise NotImplementedError", False),
    ],
)
def test_a_placeholder_is_told_from_a_body_with_no_source(docstring, body, empty):
    exec(f"def outer(free):\n def op(x):\n  {docstring}\n  {body}\n return op", names := {})
    assert is_placeholder(names["outer"](1)) == empty


def test_an_empty_body_is_no_default():
    @ext.extension(autodiff=True)
    class Ops:
        @staticmethod
        def dots(x: FloatTensor) -> FloatTensor: ...

        @staticmethod
        def documented(x: FloatTensor) -> FloatTensor:
            """Only this."""

        @staticmethod
        def raising(x: FloatTensor) -> FloatTensor:
            """And this."""
            raise NotImplementedError("later")

    for op in (Ops.dots, Ops.documented, Ops.raising):
        ext.implements(op, "ndarray")(lambda x: x + 1 if x.ndim else NotImplemented)
        with pytest.raises(Unsupported, match="no implementation for cpu; it runs on ndarray"):
            op(one())
        with pytest.raises(Unsupported, match="declined"):
            op(one("ndarray")[0])
        with pytest.raises(NoGradient, match="backward"):
            op(one("ndarray").track())


def test_an_extension_without_autodiff_refuses_tracked_floats():
    with pytest.raises(NoGradient, match="autodiff=True"):
        declared()(one().track())


def test_a_duplicate_raises_unless_it_replaces():
    op = declared()
    ext.implements(op, "cpu")(lambda x, k: x + 1)
    assert op(one()).item() == 2
    with pytest.raises(SpecError, match=r"already has an implementation for cpu, from .*test_routing\.py"):
        ext.implements(op, "cpu")(lambda x, k: x + 2)
    ext.implements(op, "cpu", replace=True)(lambda x, k: x + 3)
    assert op(one()).item() == 4


def test_an_id_can_be_implemented_before_or_after_it_is_declared():
    ext.implements("vendor.early.op", "cpu")(lambda x, k: x + 1)
    early, late = declared(name="vendor.early"), declared()
    ext.implements(f"{__name__}.Ops.op", "cpu")(lambda x, k: x + 2)
    assert [early(one()).item(), late(one()).item()] == [2, 3]


def test_a_class_implements_a_whole_extension_or_nothing():
    @ext.extension
    class Ops:
        @staticmethod
        def a(x: FloatTensor) -> FloatTensor: ...

        @staticmethod
        def b(x: FloatTensor) -> FloatTensor: ...

    class Half:
        @staticmethod
        def a(x):
            return x + 1

    class Whole:
        a = Half.a

        def b(x):
            return x + 2

    with pytest.raises(SpecError, match="lacks b"):
        ext.implements(Ops, "cpu")(Half)
    ext.implements(Ops, "cpu")(Whole)
    assert [Ops.a(one()).item(), Ops.b(one()).item()] == [2, 3]


def test_an_op_with_no_tensor_runs_on_its_only_backend_or_on_its_device():
    @ext.extension("ndarray")
    class Fixed:
        @staticmethod
        def load(i: int) -> IntTensor: ...

    @ext.extension
    class Placed:
        @staticmethod
        def load(i: int, device: str | None = None) -> IntTensor:
            return ext.arange(i, device=device)

    ext.implements(Fixed.load, "ndarray")(lambda i: np.arange(i))
    found = [Fixed.load(2), Placed.load(2), Placed.load(2, device="ndarray")]
    assert [(x.device.backend, x.numpy().tolist()) for x in found] == [
        (n, [0, 1]) for n in ("ndarray", "cpu", "ndarray")
    ]


def test_a_listed_backend_need_not_be_installed():
    @ext.extension("photonic")
    class Ops:
        @staticmethod
        def load(i: int) -> IntTensor: ...

    with pytest.raises(BackendUnavailable, match="photonic"):
        Ops.load(1)


def no_tensor(i: int) -> FloatTensor: ...
def no_result(x: FloatTensor): ...
def no_effect(x: FloatTensor) -> None: ...
def reserved(x: FloatTensor, engine: int) -> FloatTensor: ...
def method(self, x: FloatTensor) -> FloatTensor: ...


@pytest.mark.parametrize(
    ("function", "backends", "autodiff", "message"),
    [
        (no_tensor, (), False, "exactly one backend"),
        (no_tensor, ("cpu", "cuda"), False, "exactly one backend"),
        (no_tensor, ("cpu",), True, "cannot be autodiff"),
        (no_result, (), False, "return type is missing"),
        (no_effect, (), False, "writes nothing"),
        (reserved, (), False, "reserved"),
        (method, (), False, "staticmethod"),
        (no_effect, ("cuda:0",), False, "no index"),
    ],
)
def test_a_bad_spec_is_refused_at_definition(function, backends, autodiff, message):
    with pytest.raises(SpecError, match=message):
        ext.extension(*backends, autodiff=autodiff)(type("Ops", (), {"op": staticmethod(function)}))


@pytest.mark.parametrize("wrong", [lambda x: x, lambda y, k: y, lambda k, x: x, lambda x, k, more: x, lambda *args: 0])
def test_an_implementation_with_another_signature_is_refused(wrong):
    with pytest.raises(SpecError, match=r"must take \(x, k\)"):
        ext.implements(declared(), "cpu")(wrong)


def test_a_bad_rule_is_refused_at_definition():
    with pytest.raises(SpecError, match="names 'y'"):
        ext.backward(declared(autodiff=True))(lambda grad, y: {})
    with pytest.raises(SpecError, match="autodiff=True"):
        ext.backward(declared())(lambda grad: {})
    with pytest.raises(SpecError, match="is not an op"):
        ext.backward(print)(lambda grad: {})


@pytest.mark.parametrize(
    ("name", "meant"),
    [("cdua", "cuda"), ("CUDA", "cuda"), ("vulcan", "vulkan"), ("webgl", None), ("my-gpu", None), ("webgpu", None)],
)
def test_only_a_near_miss_of_a_known_name_warns(name, meant):
    with warnings.catch_warnings(record=True, action="always") as caught:
        declared(name)
    assert [str(each.message).split("did you mean ")[1] for each in caught] == [f"{meant!r}?"] * bool(meant)


def test_every_built_in_op_has_a_valid_spec_and_a_docstring():
    assert ext.nn.softmax and ext.quant.quantize
    ours = [op for id, op in list(declare.OPS.items()) if id.startswith("ext.")]
    assert len(ours) > 80 and all(len(op.schemas) == len(op.parameters) for op in ours)
    assert set(ext.ops.__all__) <= set(ext.__all__)
    assert [name for name in ext.__all__ if name != "newaxis" and not getattr(ext, name).__doc__] == []


@kl.kernel
def fill(x: kl.In, out: kl.Out):
    out[kl.global_id(), 0] = x[kl.global_id()]


def test_meta_gives_shapes_from_a_rule_a_kernel_or_a_default_body():
    @ext.extension("cpu")
    class Ops:
        @staticmethod
        def ruled(x: FloatTensor, n: int) -> tuple[IntTensor, int]: ...

        @staticmethod
        def launched(x: FloatTensor) -> FloatTensor: ...

    @ext.implements(Ops.launched, ext.KERNELS)
    def _(x):
        out = ext.empty((x.size, 1), device=x.device)
        fill.launch(x, out, threads=x.size)
        return out

    x = ext.empty(1 << 40, device="meta")
    with pytest.raises(Unsupported, match=r"ext\.shapes"):
        Ops.ruled(x, 2)
    ext.shapes(Ops.ruled)(lambda x, n: (ext.Like((n, *x.shape), ext.int8), n))
    ruled, n = Ops.ruled(x, 2)
    assert (ruled.shape, ruled.dtype, n, Ops.launched(x).shape) == ((2, 1 << 40), ext.int8, 2, (1 << 40, 1))
    w = ext.empty((5, 3), device="meta").track()
    loss = ext.nn.cross_entropy(ext.empty((7, 5), device="meta") @ w, ext.zeros(7, dtype=ext.int32, device="meta"))
    assert ext.gradients(loss)[w].shape == (5, 3)
    with pytest.raises(Unsupported, match="no data"):
        loss.item()

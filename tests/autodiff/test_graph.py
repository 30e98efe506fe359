import dataclasses
import gc
import tracemalloc

import numpy as np
import pytest

import ext
from ext import FloatTensor, IntTensor
from ext import lang as kl
from ext.errors import KindMismatch, NoGradient, Overwritten, ShapeError, SpecError, TrackingMismatch
from ext.testing import check_gradients


def tensor(*values):
    return ext.asarray(list(values), dtype=ext.float64)


def slope(loss, x):
    return ext.gradients(ext.sum(loss))[x].numpy().tolist()


def test_a_chain_of_100000_ops_differentiates_and_is_freed():
    x = y = tensor(1).track()
    for _ in range(50_000):
        y = -(y + x)
    assert slope(y, x) == [1]
    del y


def test_fan_out_is_summed_once_for_each_node():
    x = y = tensor(1).track()
    for _ in range(60):
        y = y + y
    assert slope(y, x) == [2.0**60]


def test_broadcast_axes_are_summed_and_dtypes_restored():
    a, b = ext.ones((3, 1), dtype=ext.float16).track(), ext.ones(4, dtype=ext.float64).track()
    grads = ext.gradients(ext.sum(a * b + b))
    assert (grads[a].dtype, grads[a].numpy().tolist(), grads[b].numpy().tolist()) == (ext.float16, [[4]] * 3, [6] * 4)


def test_only_floats_are_tracked():
    with pytest.raises(KindMismatch, match="only float"):
        ext.asarray([1]).track()
    logits = ext.asarray([[0.0, 1.0], [2.0, 1.0]]).track()
    accuracy = ext.mean(ext.argmax(logits, axis=1) == ext.asarray([1, 1]))
    assert (accuracy.item(), accuracy.tracked, ext.astype(logits, ext.int32).tracked) == (0.5, False, False)


def test_a_gradient_that_does_not_exist_is_refused():
    x, unused = tensor(1, 2).track(), tensor(3).track()
    middle = x * 2
    grads = ext.gradients(ext.sum(middle))
    for key, message in ((unused, "does not depend"), (middle, "result of an op"), (x.detach(), "not a tracked")):
        with pytest.raises(NoGradient, match=message):
            grads[key]
    assert (x in grads, grads.get(unused), grads[x].tracked) == (True, None, False)
    with pytest.raises(NoGradient, match="no tracked tensor"):
        ext.gradients(ext.sum(x.detach()))
    with pytest.raises(ShapeError, match="not one real number"):
        ext.gradients(middle)


def test_gradients_never_share_memory():
    a, b = tensor(1, 2).track(), tensor(3, 4).track()
    seed = tensor(1, 1)
    for grads in (ext.gradients(ext.sum(a + b)), ext.gradients(a + b, seed)):
        grads[a][0] = 9
        assert grads[b].numpy().tolist() == seed.numpy().tolist() == [1, 1]


def test_strict_tracking_refuses_a_mix_but_not_of_integers():
    @ext.extension(autodiff=True, strict_tracking=True)
    class Ops:
        @staticmethod
        def op(a: FloatTensor, b: list[FloatTensor], n: IntTensor) -> FloatTensor:
            return a * b[0] * n

    x, n = tensor(3).track(), ext.asarray([2])
    assert slope(Ops.op(x, [x], n), x) == [12]
    with pytest.raises(TrackingMismatch, match=r"a is tracked and b\[0\] is not"):
        Ops.op(x, [tensor(1)], n)


@ext.struct
class Layer:
    weight: FloatTensor
    bias: FloatTensor | None
    steps: IntTensor


@ext.extension(autodiff=True)
class Model:
    @staticmethod
    def run(layer: Layer, inputs: dict[str, list[FloatTensor]]) -> tuple[FloatTensor, str, Layer]: ...


@ext.implements(Model.run, "cpu")
def _(layer, inputs):
    return layer.weight * inputs["x"][0], "label", Layer(np.exp(layer.weight), None, layer.steps + 1)


@ext.backward(Model.run)
def _(grad, out, layer, inputs, needs):
    assert (grad[1], grad[2].steps) == ("label", None) and needs <= {"layer", "inputs"}
    weight = grad[0] * inputs["x"][0] + grad[2].weight * out[2].weight
    return {"layer": Layer(weight, None, None), "inputs": {"x": [grad[0] * layer.weight]}}


def test_gradients_flow_through_structs_containers_and_unused_results():
    steps = ext.asarray([1])

    def run(weight, x):
        return Model.run(Layer(weight, None, steps), {"x": [x]})

    check_gradients(run, tensor(1, 2), tensor(3, 4))
    check_gradients(lambda w, x: run(w, x)[0], tensor(1, 2), tensor(3, 4))
    second = ext.grad(lambda w, x: ext.sum(run(w, x)[0] * run(w, x)[2].weight))
    check_gradients(second, tensor(1, 2), tensor(3, 4))


def test_grad_takes_nested_arguments_and_several_positions():
    def loss(layer, inputs, scale):
        return ext.sum(layer.weight * inputs["x"]) * scale

    layer, inputs = Layer(tensor(2), tensor(0), ext.asarray([1])), {"x": tensor(5)}
    value, (of_layer, of_inputs) = ext.value_and_grad(loss, (0, 1))(layer, inputs, scale=3)
    assert (value.item(), value.tracked, of_layer.steps) == (30, False, None)
    assert [each.item() for each in (of_layer.weight, of_layer.bias, of_inputs["x"])] == [15, 0, 6]


def test_higher_derivatives_work_and_keep_their_levels_apart():
    x = ext.asarray(0.5, dtype=ext.float64)
    assert ext.grad(ext.grad(ext.grad(ext.sin)))(x).item() == pytest.approx(-np.cos(0.5))
    assert ext.grad(ext.grad(lambda v: v * 3))(x).item() == 0
    assert ext.grad(lambda a: a * ext.grad(lambda b: a + b)(a))(x).item() == 1
    w = x.track()
    first = ext.gradients(w * w * w, tracked=True)[w]
    assert ext.gradients(first)[w].item() == 3


def with_rule(rule, forward=None):
    @ext.extension(autodiff=True)
    class Ops:
        @staticmethod
        def op(a: FloatTensor, b: FloatTensor) -> FloatTensor:
            return a * b

    ext.backward(Ops.op)(rule)
    if forward:
        ext.forward(Ops.op)(forward)
    return Ops.op


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda grad: {"b": grad}, NoGradient, "no gradient for a"),
        (lambda grad: {"a": grad, "c": grad}, NoGradient, "'c', which is not a parameter"),
        (lambda grad: grad, NoGradient, "not a dict"),
        (lambda grad: {"a": grad[:1]}, ShapeError, "no broadcast"),
        (lambda grad: {"a": 1.0}, KindMismatch, "must be a float tensor"),
        (lambda grad, saved: {"a": grad}, SpecError, "ext.forward"),
    ],
)
def test_a_wrong_rule_is_refused(rule, error, message):
    x = tensor(1, 2).track()
    with pytest.raises(error, match=message):
        slope(with_rule(rule)(x, tensor(1, 2)), x)


def test_none_is_zero_and_needs_names_only_what_is_wanted():
    asked = []
    x, y = tensor(1, 2).track(), tensor(3, 4).track()
    op = with_rule(lambda needs: asked.append(needs) or dict.fromkeys(needs))
    assert slope(op(x, y), x) == slope(op(y.detach(), x), x) == [0, 0]
    ext.grad(lambda a: ext.sum(op(a, y)))(x.detach())
    assert asked == [{"a", "b"}, {"b"}, {"a"}]


def test_a_forward_rule_runs_only_when_tracked_and_has_no_second_derivative():
    calls = []
    op = with_rule(
        lambda grad, saved: {"a": grad * saved["b"], "b": grad * saved["a"]},
        lambda a, b: calls.append(1) or (a * b, {"a": a, "b": b}),
    )
    x = tensor(3)
    assert (op(x, x).item(), calls) == (9, [])
    square = ext.grad(lambda v: op(v, v))
    assert (square(x).item(), calls) == (6, [1])
    with pytest.raises(NoGradient, match="no second derivative"):
        ext.grad(square)(x)


def test_a_rule_keeps_only_what_it_names():
    def rule(grad, a: ext.Like, b):
        return {"a": ext.reshape(grad * b, a.shape)}

    x = tensor(1, 2).track()
    a, b = x + 0, tensor(3, 4)
    loss = with_rule(rule)(a, b)
    a.detach()[0] = 9
    assert slope(loss, x) == [3, 4]


@kl.kernel
def clear(x: kl.Out):
    x[kl.global_id()] = 0


@pytest.mark.parametrize("strategy", ["none", "balanced"])
@pytest.mark.parametrize(
    "write", [lambda x: x.__setitem__(0, 5), lambda x: clear.launch(x[1:], threads=1), lambda x: x.__iadd__(1)]
)
def test_overwriting_a_saved_tensor_is_refused(write, strategy):
    data = tensor(1, 2)
    x = data.track(strategy)
    loss = ext.sin(x)
    write(data)
    with pytest.raises(Overwritten, match="sin"):
        slope(loss, x)


def test_a_tracked_leaf_is_neither_launched_on_nor_written():
    x = tensor(1).track()
    with pytest.raises(NoGradient, match="clear: the target came from"):
        clear.launch(x, threads=1)
    with pytest.raises(NoGradient):
        x[0] = 1
    with pytest.raises(NoGradient, match="in place"):
        x += 1


def test_a_result_that_depends_on_a_captured_tracked_tensor_is_refused():
    hidden, x = tensor(2).track(), tensor(1).track()
    op = with_rule(lambda grad: {"a": grad, "b": grad})
    ext.implements(op, ext.KERNELS)(lambda a, b: a * hidden)
    with pytest.raises(NoGradient, match="not an argument"):
        op(x, x)


def test_the_strategy_passes_to_every_result_and_two_do_not_mix():
    x = tensor(1).track(checkpointing="balanced")
    first, _, layer = Model.run(Layer(x, None, ext.asarray([1])), {"x": [tensor(2)]})
    assert [each.checkpointing for each in (first, layer.weight, layer.steps, ext.sum(x))] == [
        "balanced",
        "balanced",
        None,
        "balanced",
    ]
    for mix in (lambda y: x * y, lambda y: ext.stack([x, y])):
        with pytest.raises(TrackingMismatch, match=r"'balanced'.*'none'"):
            mix(tensor(1).track())


def test_balanced_checkpointing_lowers_peak_memory_and_keeps_the_gradient():
    data = ext.asarray(np.linspace(-1, 1, 50_000, dtype=np.float32), device="ndarray")

    def run(strategy):
        gc.collect()
        tracemalloc.start()
        x = y = data.track(strategy)
        for _ in range(120):
            y = ext.sin(y) * 1.01
        gradient = ext.gradients(ext.sum(y))[x].numpy()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return gradient, peak

    (plain, plain_peak), (balanced, balanced_peak) = run("none"), run("balanced")
    np.testing.assert_array_equal(plain, balanced)
    assert balanced_peak < plain_peak / 3


def test_balanced_checkpointing_gives_second_derivatives():
    x = tensor(0.3, 0.7).track("balanced")
    first = ext.gradients(ext.sum(ext.exp(ext.sin(x[::-1] * 2))), tracked=True)[x]
    v = 2 * x.numpy()
    np.testing.assert_allclose(slope(first, x), 4 * np.exp(np.sin(v)) * (np.cos(v) ** 2 - np.sin(v)))


@dataclasses.dataclass
class Pair:
    a: FloatTensor
    b: float


@pytest.mark.parametrize(
    ("annotation", "wrap"), [(tuple, lambda v: (v, 1.0)), (list, lambda v: [v]), (Pair, lambda v: Pair(v, 1.0))]
)
@pytest.mark.parametrize("autodiff", [True, False])
def test_a_loosely_annotated_result_never_loses_its_gradient(annotation, wrap, autodiff):
    @ext.extension(autodiff=autodiff)
    class Ops:
        @staticmethod
        def op(x: FloatTensor) -> annotation:
            return wrap(x * 2)

    def loss(x):
        result = Ops.op(x)
        return (result.a if annotation is Pair else result[0]) + x

    if autodiff:
        assert ext.grad(loss)(tensor(1)).item() == 3
    else:
        with pytest.raises(NoGradient):
            ext.grad(loss)(tensor(1))


def test_what_is_not_traced_has_the_gradient_none():
    found = ext.grad(lambda pair: pair.a * pair.b)(Pair(tensor(1), 2.0))
    assert (found.a.item(), found.b) == (2, None)


def test_a_rule_sees_what_the_forward_pass_saw_or_refuses():
    x, axes = ext.ones((2, 2)).track(), [0]
    loss = ext.sum(x, axis=axes) * ext.asarray([1.0, 10.0])
    axes[0] = 1
    assert slope(loss, x) == [[1, 10], [1, 10]]

    @ext.extension(autodiff=True)
    class Ops:
        @staticmethod
        def loose(x: FloatTensor, weights: list) -> FloatTensor:
            return x * weights[0]

        @staticmethod
        def stateful(x: FloatTensor, state: ext.Mut[FloatTensor]) -> FloatTensor: ...

    ext.backward(Ops.loose)(lambda grad, weights: {"x": grad * weights[0]})
    ext.backward(Ops.stateful)(lambda grad, state: {"x": grad * state})
    weight = ext.ones(2)
    loss = Ops.loose(x, [weight])
    weight += 1
    with pytest.raises(Overwritten):
        slope(loss, x)
    with pytest.raises(SpecError, match="overwrites"):
        Ops.stateful(x, weight)


def test_a_rule_that_writes_to_its_gradient_is_refused():
    x = tensor(1).track()
    with pytest.raises(Overwritten, match="wrote to `grad`"):
        ext.gradients(with_rule(lambda grad: {"a": grad.__imul__(2)})(x, tensor(2)) + x)


def test_a_rule_that_launches_a_kernel_has_a_second_derivative():
    double = kl.kernel("def k(g: kl.In, out: kl.Out): out[0] = 2 * g[0]")

    def rule(grad):
        out = ext.empty_like(grad)
        double.launch(grad, out, threads=1)
        return {"a": out}

    op, w = with_rule(rule), tensor(5).track("balanced")
    first = ext.grad(lambda a: op(a, tensor(2)) * w, checkpointing="balanced")(tensor(1))
    assert (first.item(), ext.gradients(first)[w].item()) == (10, 2)


def test_the_softmax_rules_do_not_overflow_in_float16():
    grad = np.array([2e4, 2e4, 2e4, 1e4])
    (found,) = ext.vjp(ext.nn.log_softmax, ext.zeros(4, dtype=ext.float16))[1](ext.asarray(grad, dtype=ext.float16))
    np.testing.assert_allclose(found.numpy(), grad - grad.sum() / 4, rtol=5e-3)

"""A tracked launch among other ops, under other transforms, and in an op."""

import sys

import numpy as np
import pytest
from blocks import kernels
from PIL import Image
from support import ROOT, cli, run

import ext
from ext import FloatTensor, errors
from ext import lang as kl


@kl.kernel
def cube_threads(x: kl.In, w: kl.In, out: kl.Out):
    i = kl.global_id()
    out[i] = x[i] ** 3 * w[0]


@kl.block
def cube_blocks(x: kl.In, w: kl.In, out: kl.Out):
    for m in kl.grid(kl.tiles(x.shape[0])):
        total = kl.zeros((m,))
        for k in kl.tiles(w.shape[0]):
            total += (x[m][:, None] * w[k]).sum(axis=1)
        out[m] = total * x[m] ** 2


def tensor(values, device="ndarray"):
    return ext.asarray(np.float32(values), device=device)


def by_threads(x, w):
    cube_threads.launch(x, w, out := ext.empty_like(x), threads=x.size)
    return out


def by_blocks(x, w):
    cube_blocks.launch(x, w, out := ext.empty_like(x))
    return out


def summed(f):
    return lambda *args: ext.sum(f(*args) ** 2)


def pushed(f):
    return lambda x, w: ext.jvp(f, (x, w), (x * 0.5 + 1, w * 2))[1]


def mapped(f, axes=(0, None)):
    return lambda x, w: ext.vmap(f, axes)(
        *(own if axis is None else ext.stack([own, own * 2]) for own, axis in zip((x, w), axes))
    )


def pulled(f):
    return lambda x, w: ext.concat(ext.grad(summed(f), (0, 1))(x, w))


def thrice(f):
    jitted = ext.jit(f)
    return lambda x, w: [jitted(x + k, w) for k in (2, 1, 0)][-1]


COMPOSITIONS = {
    "grad of grad": lambda f: pulled(pulled(f)),
    "jvp of grad": lambda f: pushed(pulled(f)),
    "grad of jvp": lambda f: pulled(pushed(f)),
    "jvp of jvp": lambda f: pushed(pushed(f)),
    "vmap of grad": lambda f: mapped(pulled(f)),
    "grad of vmap": lambda f: pulled(mapped(f)),
    "vmap of vmap": lambda f: mapped(mapped(f), (None, 0)),
    "vmap of jvp": lambda f: mapped(pushed(f)),
    "jvp of vmap": lambda f: pushed(mapped(f)),
    "jit of grad": lambda f: thrice(pulled(f)),
    "grad of jit": lambda f: pulled(thrice(f)),
    "jit of vmap of jvp": lambda f: thrice(mapped(pushed(f))),
    "grad of checkpoint": lambda f: pulled(ext.checkpoint(f)),
}


@pytest.mark.parametrize("launch", [by_threads, by_blocks])
@pytest.mark.parametrize("name", COMPOSITIONS)
def test_transforms_of_a_launch_compose_as_those_of_ops_do(name, launch):
    x, w = tensor([0.5, -1, 1.25]), tensor([0.75])
    got, want = (COMPOSITIONS[name](f)(x, w) for f in (launch, lambda x, w: x**3 * w))
    np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-4)


def test_a_second_derivative_is_right_where_the_first_is_zero():
    @kl.kernel
    def ratio(x: kl.In, out: kl.Out):
        i = kl.global_id()
        out[i] = kl.exp(x[i]) / (x[i] + 2)

    def residual(x):
        ratio.launch(x, out := ext.empty_like(x), threads=x.size)
        return ext.sum((out - 0.5) ** 2)

    x, slope = ext.zeros(1, device="ndarray"), ext.grad(residual)
    curvatures = ext.grad(lambda v: ext.sum(slope(v)))(x), ext.jvp(slope, (x,), (x + 1,))[1]
    assert [each.item() for each in (slope(x), *curvatures)] == [0, 0.125, 0.125]


def test_tracked_inputs_track_the_outputs():
    x, w = tensor([1, 2]).track(), tensor([2])
    out = by_threads(x, w)
    assert out.tracked and not by_threads(x.detach(), w).tracked
    assert ext.gradients(ext.sum(out))[x].numpy().tolist() == [6, 24]


def test_steps_may_read_and_write_rows_of_one_tensor_or_update_in_place():
    def loss(x, w):
        states = ext.zeros((3, 2), device="ndarray")
        states[0] = x
        for t in range(2):
            cube_threads.launch(states[t], w, states[t + 1], threads=2)
        cube_threads.launch(states[2], w, states[2], threads=2)
        return ext.sum(states)

    def expected(x, w):
        return ext.sum(x + x**3 * w + ((x**3 * w) ** 3 * w) ** 3 * w)

    for got, want in zip(*(ext.grad(f, (0, 1))(tensor([0.9, 1.1]), tensor([0.8])) for f in (loss, expected))):
        np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-5)


def test_an_input_that_may_show_the_launchs_own_writes_is_refused():
    @kl.kernel
    def chain(x: kl.In, out: kl.Out):
        for i in range(1, x.shape[0]):
            out[i] = x[i - 1] * 2

    y = tensor([1, 2, 3]).track() * 1
    with pytest.raises(errors.NoGradient, match=r"x and out overlap.*kl.InOut"):
        chain.launch(y, y, threads=1)


def test_a_leaf_cannot_be_an_output_and_a_kept_input_cannot_be_overwritten():
    x, w = tensor([1, 2]).track(), tensor([2])
    with pytest.raises(errors.NoGradient, match="would lose its gradient"):
        cube_threads.launch(tensor([1, 2]), w, x, threads=2)
    out = by_threads(x, w)
    w[...] = 5
    with pytest.raises(errors.Overwritten, match="cube_threads"):
        ext.gradients(ext.sum(out))


def test_the_gradient_is_of_the_code_that_ran_when_a_captured_value_changes():
    factor = 2.0

    @kl.kernel
    def scale(x: kl.In, out: kl.Out):
        out[0] = x[0] * factor

    x, outs = tensor([1]).track(), []
    for factor in (2.0, 3.0):  # noqa: B007
        scale.launch(x, out := ext.empty_like(x), threads=1)
        outs.append(out)
    assert [ext.gradients(out)[x].item() for out in outs] == [2, 3]


def test_tuning_trials_leave_no_trace_in_a_gradient():
    @kl.kernel
    def add(x: kl.In, total: kl.InOut):
        total[kl.global_id()] += x[kl.global_id()]

    @kl.autotune({"spare": 0}, {"spare": 1})
    def tuned(x, total, spare):
        add.launch(x, total, threads=x.size + spare)

    x, total = tensor([1, 2], "cpu").track(), tensor([0, 0], "cpu")
    tuned(x, total)
    assert total.numpy().tolist() == [1, 2] and ext.gradients(ext.sum(total))[x].numpy().tolist() == [1, 1]
    cube_blocks.tune().launch(x, x.detach()[:1], out := tensor([0, 0], "cpu"))
    assert ext.gradients(ext.sum(out))[x].numpy().tolist() == [3, 12]


def test_an_op_with_only_a_kernel_gets_its_gradient_and_a_rule_wins():
    @ext.extension(autodiff=True)
    class Cubes:
        def cube(x: FloatTensor, w: FloatTensor) -> FloatTensor: ...

    ext.implements(Cubes.cube, ext.KERNELS)(by_threads)
    x, w = tensor([1, 2]), tensor([2])
    slope = ext.grad(lambda own: ext.sum(Cubes.cube(own, w)))
    assert slope(x).numpy().tolist() == [6, 24]
    assert ext.jvp(lambda own: Cubes.cube(own, w), (x,), (x,))[1].numpy().tolist() == [6, 48]
    ext.backward(Cubes.cube)(lambda grad: {"x": grad * 7, "w": None})
    assert slope(x).numpy().tolist() == [7, 7]


def test_a_batch_is_one_launch_and_a_batch_of_quantized_weights_a_loop():
    rng = np.random.default_rng(0)
    x, w = (tensor(rng.standard_normal(shape), "cpu") for shape in ((3, 5, 32), (3, 4, 32)))
    bias, packed = tensor(np.zeros(4), "cpu"), ext.quant.quantize(w, "int8")

    def product(a, b):
        kernels.matmul.launch(a, b, bias, out := ext.empty((5, 4), device="cpu"))
        return out

    for weights, dense, count in ((w, w, 1), (packed, ext.quant.dequantize(packed), 3)):
        with ext.profile() as profile:
            found = ext.vmap(product)(x, weights)
        np.testing.assert_allclose(found.numpy(), np.maximum(x.numpy() @ dense.mT.numpy(), 0), atol=1e-5)
        assert sum(row.calls for row in profile.rows if row.name.startswith("matmul")) == count


def test_explain_and_compile_show_the_derived_kernels():
    text = cube_threads.explain(tensor([1, 2]).track(), tensor([2]), tensor([0, 0]), threads=2)
    assert "cube_threads.backward on ndarray" in text and "the gradient of x: float32[2]" in text
    shown = cli("compile", f"{kernels.__file__}:matmul", "--target", "ir", "--grad", "a,b", "--explain").stdout
    assert "matmul.backward" in shown and "the gradient of b" in shown and "gradient of bias" not in shown


def test_compile_takes_a_structs_fields_by_name():
    given = "--arg", "cloth.ends=i32[9,2]", "--arg", "force=f32[5,3]", "--grad", "x,cloth.rest"
    shown = cli("compile", f"{ROOT}/examples/cloth.py:pull", "--target", "ir", *given).stdout
    assert "the gradient of cloth.rest" in shown and "atomic[" in shown.partition("pull.backward")[2]


@pytest.mark.slow
def test_the_cloth_example_reaches_its_target(tmp_path):
    options = "--side", 8, "--steps", 30, "--iterations", 100, "--device", "cpu", "-o", tmp_path / "cloth.png"
    lines = run(sys.executable, ROOT / "examples/cloth.py", *options).stdout.splitlines()
    first, last = (float(line.split()[5]) for line in (lines[0], lines[-2]))
    assert last < first / 10 and Image.open(tmp_path / "cloth.png").size == (800, 300)

"""Small vectors and matrices, and structs as parameters."""

import numpy as np
import pytest
from derived.differences import as_function, check

import ext
from ext import errors
from ext import lang as kl

rng = np.random.default_rng(0)
U, V, M = rng.standard_normal((5, 3)), rng.standard_normal((5, 3)), rng.standard_normal((5, 3, 3))


def kernel_for(text, place=""):
    head = "def geometry(us: kl.In, vs: kl.In, ms: kl.In, out: kl.InOut):\n    i = kl.global_id()\n"
    return kl.kernel(f"{head}    u, v, m = us[i, :3], vs[i, :3], ms[i, :3, :3]\n    out[i{place}] = {text}")


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("2 * u - v / 4 + (1, 2, 3) + kl.exp(-u)", lambda u, v, m: 2 * u - v / 4 + (1, 2, 3) + np.exp(-u)),
        ("kl.cross(u, v) * kl.dot(u, v) / kl.norm(m)", lambda u, v, m: np.cross(u, v) * (u @ v) / np.linalg.norm(m)),
        ("m @ u + v @ m + u @ v", lambda u, v, m: m @ u + v @ m + u @ v),
        ("m @ m.T * u + kl.outer(u, v)", lambda u, v, m: m @ m.T * u + np.outer(u, v)),
        ("m.inv() * m.det() + m.trace()", lambda u, v, m: np.linalg.inv(m) * np.linalg.det(m) + m.trace()),
        ("kl.mat3(u, v, m[int(u.x > 0)]) + kl.mat3(EYE)", lambda u, v, m: np.array([u, v, m[int(u[0] > 0)]]) + EYE),
        ("kl.vec3(u.z, m[0, 1], sum(v)) + m[:, 2]", lambda u, v, m: np.array([u[2], m[0, 1], v.sum()]) + m[:, 2]),
        ("kl.where(u > 0, u, v)[1:] * any(u > 1)", lambda u, v, m: np.where(u > 0, u, v)[1:] * (u > 1).any()),
        ("u if u.x > 0 else kl.vec3(0)", lambda u, v, m: u * (u[0] > 0)),
    ],
)
def test_vectors_and_matrices_mean_what_numpys_do(text, meaning):
    expected = np.array([meaning(*each) for each in zip(U, V, M)])
    tensors = [ext.asarray(each, device="ndarray") for each in (U, V, M, np.zeros_like(expected))]
    kernel_for(text).launch(*tensors, threads=5)
    np.testing.assert_allclose(tensors[-1].numpy(), expected, atol=1e-12)


EYE = np.eye(3)


@pytest.mark.parametrize(
    ("text", "place", "message"),
    [
        ("us[i, :]", "", r"constant bounds, as in x\[i, :3\]"),
        ("u + v[:2]", "", "do not broadcast"),
        ("m @ u[:2]", "", "cannot multiply a 3x3 matrix by a 2-vector"),
        ("kl.cross(u[:2], v[:2])", "", "needs two 3-vectors"),
        ("u", ", 0", "does not fit one element"),
        ("m", ", :3", "does not fit"),
        ("u[3]", ", 0", "cannot index a 3-vector"),
        ("u if u.x > 0 else m", "", "different shapes"),
    ],
)
def test_a_wrong_shape_is_explained(text, place, message):
    with pytest.raises(errors.CompileError, match=message):
        kernel_for(text, place).launch(*(ext.asarray(each, device="ndarray") for each in (U, V, M, U)), threads=5)


def test_they_have_derivatives_and_the_norm_has_none_at_zero():
    kernel = kernel_for("kl.cross(m.inv() @ u, v) * kl.norm(u) + kl.norm(v - v)")
    check(as_function(kernel, [3], threads=5), [U, V, M, U], "ndarray")


@ext.struct
class Material:
    stiffness: float
    soft: kl.Const[bool] = False

    @kl.func
    def force(self, stretch):
        return -self.stiffness * (kl.tanh(stretch) if self.soft else stretch)


@ext.struct
class Body:
    x: ext.FloatTensor
    force: kl.Out
    material: Material
    pinned: kl.In | None = None


@kl.kernel
def spring(body: Body):
    i = kl.global_id()
    material = body.material if body.pinned is None else Material(body.material.stiffness * body.pinned[i])
    body.force[i] = material.force(body.x[i, :3])


@kl.block
def springs(body: Body):
    for m in kl.grid(kl.tiles(body.x.shape[0])):
        body.force[m, :] = body.material.force(body.x[m, :])


@pytest.mark.parametrize("launch", [lambda body: spring.launch(body, threads=5), springs.launch])
def test_a_struct_brings_tensors_numbers_constants_and_methods(launch):
    x = ext.asarray(U, device="cpu").track()
    for material, expected in ((Material(2.0), -2 * U), (Material(3, True), -3 * np.tanh(U))):
        launch(body := Body(x, ext.empty_like(x), material))
        np.testing.assert_allclose(body.force.numpy(), expected)
    np.testing.assert_allclose(ext.gradients(ext.sum(body.force))[x].numpy(), -3 / np.cosh(U) ** 2)


def test_a_kernel_can_make_a_struct_and_a_wrong_field_is_named():
    x, factors = (ext.asarray(each, device="ndarray") for each in (U, V[:, 0]))
    spring.launch(body := Body(x, ext.empty_like(x), Material(2.0), factors), threads=5)
    np.testing.assert_allclose(body.force.numpy(), -2 * U * V[:, :1])
    with pytest.raises(errors.KindMismatch, match=r"body\.material\.stiffness must be float, got str"):
        spring.launch(Body(x, x, Material("hard")), threads=5)
    with pytest.raises(errors.KindMismatch, match="body must be a Body, got tuple"):
        spring.launch((x, x), threads=5)

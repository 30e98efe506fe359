"""`ext.einsum`, against NumPy's, and its gradient against PyTorch's."""

import numpy as np
import pytest

import ext
from ext.errors import InvalidArgument, KindMismatch, ShapeError


def drawn(seed):
    """A formula and its arrays, with repeated letters, ellipses, and axes of no or one element."""
    rng = np.random.default_rng(seed)
    extents = dict(zip("abcdE", rng.choice([0, 1, 2, 3, 3, 4, 5, 5], 5)))
    terms = ["".join(rng.choice(list(extents), rng.integers(0, 4))) for _ in range(rng.integers(1, 5))]
    batches = [((2, 3), (1, 3), (3,), ())[rng.integers(4)] if seed % 3 == 0 else () for _ in terms]
    arrays = [rng.integers(-3, 4, (*batch, *map(extents.get, term))) for term, batch in zip(terms, batches)]
    dots, used = "..." * (seed % 3 == 0), sorted(set("".join(terms)))
    result = f"->{dots}" + "".join(rng.permutation(used)[: rng.integers(len(used) + 1)]) if seed % 4 else ""
    return ", ".join(dots + term for term in terms) + result, arrays


@pytest.mark.parametrize("seeds", [range(first, first + 50) for first in range(0, 150, 50)])
def test_drawn_formulas_mean_what_numpys_do(seeds):
    for seed in seeds:
        formula, arrays = drawn(seed)
        found = ext.einsum(formula, *(ext.asarray(each.astype("f"), device="ndarray") for each in arrays))
        np.testing.assert_array_equal(found.numpy(), np.einsum(formula, *arrays).astype("f"), formula, strict=True)


@pytest.mark.parametrize("dtypes", [("?", "?"), ("i", "i"), ("F", "f"), ("b", "h")])
def test_dtypes_are_promoted(dtypes):
    a, b = (np.arange(6).reshape(2, 3).astype(each) for each in dtypes)
    found = ext.einsum("ij,kj", *(ext.asarray(each, device="ndarray") for each in (a, b)))
    np.testing.assert_array_equal(found.numpy(), np.einsum("ij,kj", a, b), strict=True)


def test_the_gradient_is_pytorchs():
    torch, formula = pytest.importorskip("torch"), "bii,bjk,ik->jb"
    arrays = [np.random.default_rng(0).standard_normal(shape) for shape in ((2, 3, 3), (1, 4, 5), (3, 5))]
    theirs = [torch.tensor(each, requires_grad=True) for each in arrays]
    expected = torch.autograd.grad((torch.einsum(formula, *theirs) ** 2).sum(), theirs)
    found = ext.grad(lambda given: ext.sum(ext.einsum(formula, *given) ** 2))(
        [ext.asarray(a, device="ndarray") for a in arrays]
    )
    for own, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(own.numpy(), wanted.numpy(), rtol=1e-10)


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        ("bthd,bshd->bhts", [(2, 70, 3, 8), (2, 9, 3, 8)]),
        ("bhij,kij->bhk", [(2, 3, 4, 5), (6, 4, 5)]),
        ("bcp,fc->bfp", [(2, 5, 64), (7, 5)]),
    ],
)
def test_operands_reach_the_product_as_views(formula, shapes, monkeypatch):
    from ext.ops.primitives import Primitives

    given, seen, product = [ext.ones(shape) for shape in shapes], [], Primitives.matrix_product
    monkeypatch.setattr(Primitives, "matrix_product", lambda a, b: seen.extend((a, b)) or product(a, b))
    ext.einsum(formula, *given)
    assert {id(each._storage) for each in seen} == {id(each._storage) for each in given}


@pytest.mark.parametrize(
    ("formula", "error"),
    [
        ("ij,jk->ik", ShapeError),
        ("ii,jk", ShapeError),
        ("ijk,jk", ShapeError),
        ("ij", InvalidArgument),
        ("ij,ij->k", InvalidArgument),
        ("ij,ij->ii", InvalidArgument),
        ("i.,ij", InvalidArgument),
        ("i$,ij", InvalidArgument),
        (None, KindMismatch),
    ],
)
def test_bad_formulas_are_refused(formula, error):
    with pytest.raises(error, match="einsum"):
        ext.einsum(formula, ext.ones((2, 3)), ext.ones((2, 3)))

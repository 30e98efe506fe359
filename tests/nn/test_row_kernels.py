"""Softmax, cross-entropy and the norms over rows of any length, with their gradients, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import ext
from ext import errors, nn
from ext.testing import assert_close

RNG = np.random.default_rng(0)


def check(ours, theirs, device, *shapes):
    arrays = [RNG.standard_normal(shape, np.float32) * 3 + 1 for shape in shapes]
    leaves = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in arrays]
    expected = theirs(*leaves)
    found, pull_back = ext.vjp(ours, *(ext.asarray(each, device=device) for each in arrays))
    weights = RNG.standard_normal(found.shape).astype(np.float32)
    slopes = torch.autograd.grad(expected, leaves, torch.tensor(weights, dtype=torch.float64))
    for a, b in zip((found, *pull_back(ext.asarray(weights, device=device))), (expected, *slopes)):
        assert_close(a, b.detach().numpy(), rtol=1e-3, atol=1e-5 * float(b.detach().abs().max()))


@pytest.mark.parametrize(("shape", "axis"), [((5, 33), 1), ((1, 40_003), 1), ((300, 7), 0)])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_along_any_axis(device, name, shape, axis):
    check(lambda x: getattr(nn, name)(x, axis), lambda x: getattr(torch, name)(x, axis), device, shape)


@pytest.mark.parametrize(("reduction", "classes"), [("mean", 40_003), ("sum", 10), ("none", 10)])
def test_an_ignored_label_has_no_loss_and_no_gradient(device, reduction, classes):
    labels, options = [3, -100, classes - 1], {"reduction": reduction, "ignore_index": -100}
    check(
        lambda x: nn.cross_entropy(x, ext.asarray(labels, device=device), **options),
        lambda x: functional.cross_entropy(x, torch.tensor(labels), **options),
        device,
        (3, classes),
    )
    with pytest.raises(errors.OutOfBounds, match="cross_entropy"):
        nn.cross_entropy(ext.ones((3, classes), device=device), ext.asarray(labels, device=device)).numpy()


def test_cross_entropy_keeps_no_probabilities():
    x, labels = ext.ones((64, 1 << 14)).track(), ext.arange(64)
    before = x.device.engine.bytes_in_use()
    loss = nn.cross_entropy(x, labels)
    assert loss.tracked and x.device.engine.bytes_in_use() - before < x.size


@pytest.mark.parametrize("shape", [(70, 48), (2, 20_000)])
def test_the_norms_of_short_and_long_rows(device, shape):
    n = shape[1:]
    check(nn.layer_norm, lambda x, w, b: functional.layer_norm(x, n, w, b), device, shape, n, n)
    check(nn.layer_norm, lambda x: functional.layer_norm(x, n), device, shape)
    check(nn.rms_norm, lambda x, w: functional.rms_norm(x, n, w, 1e-6), device, shape, n)


def test_batch_norm_over_many_images(device):
    check(
        lambda x, w, b: nn.batch_norm(x, None, None, w, b, training=True),
        lambda x, w, b: functional.batch_norm(x, None, None, w, b, training=True),
        device,
        (40, 3, 9, 9),
        (3,),
        (3,),
    )

"""`torch.compile(backend="ext")` against eager PyTorch: memory, sizes, devices and what stays in PyTorch."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from aten.comparing import check, compiled
from support import required_device

from ext.dispatch import memory
from ext.errors import OutOfBounds, Unsupported


@pytest.fixture(autouse=True)
def _fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture
def remote_memory():
    """The options for a device that cannot use PyTorch's memory."""
    return {"device": required_device("vulkan")}


@pytest.fixture
def uploads(monkeypatch):
    """The size of each array that goes to a device."""
    sizes, upload = [], memory.upload
    monkeypatch.setattr(memory, "upload", lambda array, device: sizes.append(array.size) or upload(array, device))
    return sizes


def test_cheap_values_are_not_saved_for_the_backward_pass():
    def chain(x):
        return (x * torch.tanh(x + 0.5 * x**3)).sin()

    x, saved = torch.randn(8, 9, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        found = torch.compile(chain, backend="ext")(x)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (found, chain(x))))
    assert len(saved) <= 2  # eager PyTorch saves five


def test_results_have_eager_strides_and_share_memory_as_eager_ones_do():
    def function(x):
        y = x.permute(2, 0, 1) * 2
        return y, y[1:, 0], y.clone(), x.clone(), x[1], y.flip(0), x.new_ones(2, 3), y.sum(1).expand(2, 4, 3)

    x = torch.randn(3, 3, 4)[1:]
    for _ in range(2):
        found, expected = compiled(function)(x), function(x)
        torch.testing.assert_close(found, expected, check_stride=True)
        for results in (found, expected):
            places = [each.untyped_storage().data_ptr() for each in (x, *results)]
            assert [places.index(each) for each in places] == [0, 1, 1, 3, 4, 0, 6, 7, 8]


def test_one_kernel_writes_results_of_different_layouts():
    check(lambda x: ((y := x * 2), y.T.contiguous() + 1, y + 1), torch.randn(128, 160))


def test_inputs_are_read_where_they_are(uploads):
    function, data = compiled(lambda x: x * 2), torch.arange(40.0)
    for start in (0, 1, 1, 7):
        data += 1
        assert torch.equal(function(data[start : start + 20 : 2]), 2 * data[start : start + 20 : 2])
    assert uploads == []


def test_writes_to_inputs_and_their_aliases_are_kept():
    def function(a, b):
        a[1:3].mul_(2)
        b.add_(1)
        return a.sum() + b.as_strided((2,), (2,), 3)

    ours, theirs = torch.arange(8.0), torch.arange(8.0)
    for _ in range(2):
        assert torch.equal(compiled(function)(ours[:6], ours[2:]), function(theirs[:6], theirs[2:]))
        assert torch.equal(ours, theirs)


def test_a_result_can_be_written_before_the_backward_pass():
    x = torch.ones(3, 4, requires_grad=True)
    compiled(lambda x: x.T * 2)(x).mul_(3).sum().backward()
    assert x.grad.unique().tolist() == [6]


def test_one_graph_serves_every_length():
    def function(x, scale):
        return torch.cat([x, x[:-1]]).softmax(0)[: len(x) // 2 + 1] * scale + torch.arange(x.shape[1]) / len(x)

    run = compiled(function, dynamic=True)
    for turn, length in enumerate([5, 9, 9, 9, 6]):
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            check(function, torch.randn(length, 4), 0.5 + turn, run=run, calls=1)


def test_a_size_that_depends_on_data_is_found_by_pytorch():
    def function(x):
        return x[x > 0].exp().sum()

    with pytest.warns(UserWarning, match="aten.index.Tensor"):
        run = compiled(function, fallback=True)
        for count in (2, 5):
            x = torch.linspace(-1, 1, 2 * count)
            torch.testing.assert_close(run(x), function(x))


def lacking(x):
    return torch.special.bessel_j0(torch.special.bessel_j0(x.detach().T * 2) + 1) * x.T


def test_an_op_that_we_lack_stays_in_pytorch_with_one_warning():
    x, run = torch.rand(3, 4) + 1, compiled(lacking, fallback=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.testing.assert_close(run(x), lacking(x), check_stride=True)
    assert ["aten.special_bessel_j0" in str(each.message) for each in caught if "ext" in str(each.message)] == [True]


def test_an_op_that_we_lack_is_an_error_without_the_fallback_or_shared_memory(remote_memory):
    with pytest.raises(Unsupported, match=r"aten\.special_bessel_j0.*'fallback' is off"):
        compiled(lacking)(torch.ones(3, 4))
    with pytest.raises(Unsupported, match=r"aten\.special_bessel_j0.*vulkan"):
        compiled(lacking, fallback=True, **remote_memory)(torch.ones(3, 4))


@pytest.mark.parametrize("options", [{"devise": "cpu"}, {"device": "abacus"}, {"fallback": "no"}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=r"devise|abacus|True or False"):
        compiled(torch.sin, **options)(torch.ones(2))


@pytest.mark.parametrize("index", [3, -1])
def test_an_index_that_pytorch_refuses_is_refused(index):
    run = compiled(lambda x, at: x.gather(0, at))
    assert run(torch.arange(3.0), torch.tensor([2])).item() == 2
    with pytest.raises(OutOfBounds):
        run(torch.arange(3.0), torch.tensor([index]))


def test_dropout_follows_the_seed_and_its_gradient_uses_the_same_mask():
    run, x = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25))), torch.ones(4000, requires_grad=True)
    torch.manual_seed(1)
    (first, second), (later, _) = run(x), run(x)
    torch.manual_seed(1)
    assert torch.equal(run(x)[0], first) and not torch.equal(first, second) and not torch.equal(first, later)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first) and first.max().item() == pytest.approx(4 / 3)


def test_weights_stay_on_a_device_until_they_change(remote_memory, uploads):
    layer, x, shared = torch.nn.Linear(6, 5), torch.randn(2, 6), np.zeros(5, np.float32)
    layer.bias = torch.nn.Parameter(torch.from_numpy(shared))
    run = compiled(layer, **remote_memory)
    changes = [
        (lambda: None, [5, 12, 30]),
        (lambda: None, [12]),
        (lambda: layer.weight.mul_(2), [12, 30]),
        (lambda: layer.weight.data[1, 2].add_(1), [12, 30]),
        (lambda: shared.put(3, 1), [5, 12]),
        (lambda: setattr(layer.weight, "data", torch.randn(5, 6)), [12, 30]),
        (lambda: None, [12]),
    ]
    with torch.no_grad():
        for change, expected in changes:
            change()
            uploads.clear()
            torch.testing.assert_close(run(x), copy.deepcopy(layer)(x))
            assert sorted(uploads) == expected


@pytest.mark.parametrize("hooked", [False, True])
def test_training_on_a_device_keeps_its_activations_there(remote_memory, uploads, hooked):
    ours = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3))
    theirs, run, x = copy.deepcopy(ours), compiled(ours, **remote_memory), torch.randn(7, 6)
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda each: each)
    for model, forward in ((ours, hooks_around(hooks, run) if hooked else run), (theirs, theirs)):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimiser.zero_grad()
            forward(x).square().mean().backward()
            optimiser.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert (7 * 5 in uploads) == hooked


def hooks_around(hooks, function):
    def call(x):
        with hooks:
            return function(x)

    return call

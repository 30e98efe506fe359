"""DLPack, the array interfaces, pickles and moves between devices."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from support import python, required_device

import ext
from ext import errors
from ext import lang as kl

BASE = np.arange(24, dtype=np.float32).reshape(4, 6)
VIEWS = [np.s_[...], np.s_[1:, 3:], np.s_[:, ::-1], np.s_[::-2, 1], np.s_[2, 3, ...], np.s_[:0]]


@pytest.mark.parametrize("key", VIEWS)
def test_any_view_is_shared_both_ways(key, device):
    host, own = BASE.copy(), ext.asarray(BASE, device=device)
    imported, exported = ext.from_dlpack(host[key], device=device), np.from_dlpack(own[key])
    np.testing.assert_array_equal((imported + 1).numpy(), BASE[key] + 1)
    imported *= 2
    exported *= 2
    expected = BASE.copy()
    expected[key] *= 2
    np.testing.assert_array_equal(host, expected)
    np.testing.assert_array_equal(own.numpy(), expected)


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3fn", "bool", "uint16", "complex128"])
def test_pytorch_agrees_on_every_dtype(name):
    theirs = torch.arange(5).to(getattr(torch, name))[1:]
    ours = ext.from_dlpack(theirs)
    back = torch.from_dlpack(ours)
    assert (ours.dtype.name, back.dtype, back.data_ptr()) == (name, theirs.dtype, theirs.data_ptr())
    assert ours.numpy().astype(complex).tolist() == theirs.tolist()
    assert np.shares_memory(np.asarray(ext.from_dlpack(array := ours.numpy())), array)


def test_memory_lives_as_long_as_its_last_user_and_no_longer():
    host = BASE.copy()
    alive, view = weakref.ref(host), torch.from_dlpack(ext.from_dlpack(host)[1])
    unused = ext.from_dlpack(host).__dlpack__(max_version=(1, 0))
    del host
    gc.collect()
    assert alive() is not None and view.tolist() == BASE[1].tolist()
    del view, unused
    assert alive() is None


def test_read_only_memory_refuses_every_write_and_stays_read_only():
    @kl.kernel
    def clear(x: kl.Out):
        x[0, 0] = 0

    x = ext.from_dlpack(np.broadcast_to(BASE, BASE.shape))
    for write in (lambda: x.__setitem__(0, 1.0), lambda: x[1:].__iadd__(1), lambda: clear.launch(x, threads=1)):
        with pytest.raises(errors.InvalidArgument, match="read-only"):
            write()
    assert not np.asarray(x).flags.writeable and not np.asarray(ext.broadcast_to(ext.ones(1), (2,))).flags.writeable
    assert not np.from_dlpack(x).flags.writeable and np.from_dlpack(x, copy=True).flags.writeable
    with pytest.raises(BufferError):
        x.__dlpack__()


def test_two_imports_of_one_array_are_known_to_overlap():
    host = np.arange(100, dtype=np.float32)
    ext.from_dlpack(host)[1:] = ext.from_dlpack(host[:-1])
    assert host.tolist() == [0, *range(99)]


def test_only_the_host_gives_numpy_its_memory_and_a_copy_must_be_asked_for():
    x, on_gpu = ext.asarray(BASE), ext.asarray(BASE, device=required_device("vulkan"))
    assert np.shares_memory(np.asarray(x), np.from_dlpack(x))
    assert np.array(x, dtype=float).flags.writeable and not hasattr(x, "__cuda_array_interface__")
    for refused in (on_gpu, x.track()):
        with pytest.raises(errors.KindMismatch, match=r"\.numpy\(\)"):
            np.asarray(refused)
        with pytest.raises(BufferError):
            np.from_dlpack(refused)
    np.testing.assert_array_equal(np.from_dlpack(on_gpu, device="cpu"), BASE)
    with pytest.raises(BufferError):
        ext.from_dlpack(BASE, device=on_gpu.device, copy=False)
    theirs = torch.ones(2)
    ext.asarray(theirs)[0], ext.asarray(theirs, copy=False)[1] = 5, 5
    assert theirs.tolist() == [1, 5]


def test_a_write_through_numpy_reaches_the_tensor_and_no_gradient():
    x, w = ext.asarray([1.0, 2.0]), ext.ones(2).track()
    before = w * x
    array = np.asarray(x)
    array *= 10
    during = w * x
    array[:] = 0
    assert x.numpy().tolist() == [0, 0]
    assert ext.gradients(ext.sum(before + during))[w].numpy().tolist() == [11, 22]


def test_scipy_filters_host_tensors():
    python(
        """
        import numpy as np, scipy.signal, ext
        sections, signal = scipy.signal.butter(4, 0.2, output="sos"), np.sin(np.arange(50.0))
        for function in (scipy.signal.sosfilt, scipy.signal.sosfiltfilt):
            found = function(ext.asarray(sections), ext.asarray(signal))
            np.testing.assert_allclose(found.numpy(), function(sections, signal))
        """,
        env={"SCIPY_ARRAY_API": 1},
    )


@pytest.mark.parametrize("lazy", [lambda z: z.conj(), lambda z: z.conj().imag, lambda z: z[::2].conj().imag[0]])
def test_pytorchs_conjugate_and_negative_bits_are_applied(lazy):
    theirs = lazy(torch.tensor([1 + 5j, 2 - 7j, 3j]))
    for convert in (ext.asarray, ext.from_dlpack, lambda x: ext.asarray([x, x])[1]):
        assert convert(theirs).numpy().tolist() == theirs.tolist()
    for convert in (ext.asarray, ext.from_dlpack):
        with pytest.raises(errors.NotShareable, match="copy=False"):
            convert(theirs, copy=False)


def test_a_pytorch_tensor_that_requires_grad_is_not_shared():
    with pytest.raises(errors.NotShareable, match="detach"):
        ext.asarray(torch.ones(2, requires_grad=True))


def test_gradients_flow_back_across_devices():
    gpu, x = required_device("vulkan"), ext.asarray([1.0, 2.0])
    assert x.to("cpu") is x
    slope = ext.grad(lambda v: ext.sum(ext.grad(lambda u: ext.sum(u.to(gpu) ** 3))(v).to("ndarray")))(x)
    assert slope.device is x.device and slope.numpy().tolist() == [6, 12]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_or_a_pickle_is_whole_and_apart(duplicate, device):
    x = ext.asarray(BASE, dtype=ext.bfloat16, device=device)
    for original in (x[::-1], ext.quant.quantize(x, "nvfp4"), x.track("balanced"), x[0, 0]):
        found = duplicate(original)
        assert (found.device, found.kind, found.dtype, found.checkpointing) == (
            device,
            original.kind,
            x.dtype,
            original.checkpointing,
        )
        ext.testing.assert_close(found, original, rtol=0, atol=0)
        assert found._storage is not original._storage
    with pytest.raises(errors.NoGradient):
        duplicate(x.track() * 2)


def test_a_pickle_of_format_1_opens():
    stored = (
        b"cext.interop.pickling\nrestore\n(I1\n(dVshape\n(I2\ntsVdtype\nVint16\nsVdevice\nVcpu:0\nsVcheckpointing\nNs"
        b"Vdata\nC\x04\x01\x00\xfe\xffstR."
    )
    assert pickle.loads(stored).numpy().tolist() == [1, -2]
    with pytest.raises(errors.Unsupported, match="format 2"):
        pickle.loads(stored.replace(b"(I1\n", b"(I2\n"))


def test_a_repr_shows_the_corners_of_a_large_tensor():
    data = np.arange(6000).reshape(3, 2000)
    shown = np.array2string(data, separator=", ", prefix="tensor(")
    assert repr(ext.asarray(data)) == f"tensor({shown}, shape=(3, 2000), dtype=int64, device='cpu:0')"


def test_using_ext_imports_no_other_framework():
    python("""
        import sys, ext, ext.interop
        repr(ext.from_dlpack(ext.ones(2) + 1))
        assert not {"torch", "jax", "scipy", "cupy"} & sys.modules.keys()
    """)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_memory_is_shared_with_cupy_and_pytorch_in_stream_order():
    import cupy

    class Bare:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    x = ext.asarray(BASE, device="cuda")
    for view in (cupy.from_dlpack(x[:, ::-1]), cupy.asarray(Bare(x[:, ::-1]))):
        np.testing.assert_array_equal(view.get(), BASE[:, ::-1])
        for back in (ext.from_dlpack(view[1:]), ext.asarray(Bare(view[1:]), copy=False)):
            np.testing.assert_array_equal((back @ back.mT).numpy(), BASE[1:] @ BASE[1:].T)
    large = ext.ones((8192, 8192), device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.from_dlpack(large @ large @ large).min().item() == 8192**2

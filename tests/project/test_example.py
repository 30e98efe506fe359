import io
import re
import sys
import zipfile

import numpy as np
import pytest
from support import ROOT, python, required_device, run

from ext.cli.common import import_user_code
from ext.testing import check_op

TRAIN = ROOT / "examples/train.py"
RNG = np.random.default_rng(0)
LABELS = RNG.integers(0, 3, 300)
SAMPLES = RNG.standard_normal((300, 2, 3)) + 4 * np.eye(3)[LABELS, None]


def accuracy(*args):
    return float(re.search(r"held-out accuracy: ([\d.]+)%", run(sys.executable, TRAIN, *args).stdout)[1])


def test_the_example_learns_the_digits_on_cpu():
    assert accuracy() >= 96


@pytest.mark.parametrize("backend", ["wgpu", "vulkan", pytest.param("opencl", marks=pytest.mark.slow)])
def test_the_example_learns_the_digits_on_each_portable_backend(backend):
    required_device(backend)
    assert accuracy("--device", backend, "--epochs", 6) >= 96


@pytest.mark.slow
def test_the_examples_op_is_right_on_every_device():
    op = import_user_code(str(TRAIN)).Fused.matmul_add_relu
    lhs, rhs, bias = (RNG.standard_normal(shape).astype(np.float32) for shape in ((7, 19), (19, 33), 33))
    assert check_op(op, lhs, rhs, bias, reference=lambda a, b, c: np.maximum(a @ b + c, 0))


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": SAMPLES, "y": LABELS},
        {"X": SAMPLES * 1e6 + 1e9, "y": np.array(["cat", "dog", "eel"])[LABELS]},
        {"data": np.asfortranarray(SAMPLES).astype(">f4"), "target": np.eye(3)[LABELS]},
        {
            "x_train": SAMPLES[:200],
            "y_train": LABELS[:200, None] * 5.0 - 1,
            "x_test": SAMPLES[200:],
            "y_test": LABELS[200:] * 5 - 1,
        },
    ],
)
@pytest.mark.slow
def test_the_example_learns_a_users_own_file(arrays, tmp_path):
    np.savez_compressed(tmp_path / "mine.npz", **arrays)
    assert accuracy("--data", tmp_path / "mine.npz", "--epochs", 5) >= 96


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": SAMPLES, "y": LABELS[None]},
        {"x": SAMPLES, "y": LABELS[:, None, None]},
        {"X_train": SAMPLES, "y_train": LABELS},
        {"X_train": SAMPLES, "y_train": LABELS[None], "X_test": SAMPLES[:9]},
        {"trainX": SAMPLES, "trainY": LABELS, "ids": np.array([None])},
    ],
)
def test_other_names_and_shapes_give_the_same_data(arrays, tmp_path):
    load = import_user_code(str(TRAIN.with_name("training_data.py"))).load
    np.savez(tmp_path / "plain.npz", x=SAMPLES, y=LABELS)
    np.savez(tmp_path / "other.npz", **arrays)
    np.testing.assert_equal(load(tmp_path / "other.npz", 0), load(tmp_path / "plain.npz", 0))


def test_a_file_keeps_its_own_validation_set(tmp_path):
    parts = {
        "train_images": SAMPLES[9:],
        "train_labels": LABELS[9:],
        "val_images": SAMPLES[:9],
        "val_labels": LABELS[:9],
    }
    np.savez(tmp_path / "mine.npz", **parts)
    data = import_user_code(str(TRAIN.with_name("training_data.py"))).load(tmp_path / "mine.npz", 0)
    np.testing.assert_equal((data.labels, data.held_labels), (LABELS[9:], LABELS[:9]))


def test_a_stated_shape_that_the_file_cannot_hold_is_refused_under_a_memory_cap(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)})
    with zipfile.ZipFile(tmp_path / "mine.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            archive.writestr(name, header.getvalue() + bytes(64))
    code = """
        import resource, training_data
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        training_data.load("mine.npz", 0)
    """
    done = python(code, env={"PYTHONPATH": TRAIN.parent}, cwd=tmp_path, status=1)
    assert "x states float32 of shape (1099511627776,), and has 64 bytes" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": SAMPLES}, "needs arrays named x and y"),
        ({"x": SAMPLES, "y": LABELS[1:]}, "300 samples need 300 labels"),
        ({"x": SAMPLES * np.where(np.arange(300) == 7, np.nan, 1)[:, None, None], "y": LABELS}, "sample 7 holds NaN"),
        ({"x": SAMPLES, "y": LABELS + 0.5}, "whole numbers"),
        ({"x": SAMPLES, "y": LABELS * 0}, "1 different labels"),
        ({"x": SAMPLES.astype(object), "y": LABELS}, ".astype(float)"),
        ({"x": SAMPLES, "y": np.array(["cat", "dog", "eel"], object)[LABELS]}, ".astype(str)"),
        ({"x": SAMPLES.T, "y": LABELS[None]}, "samples on the first axis"),
        (None, "not an .npz"),
    ],
)
def test_a_bad_file_gets_one_clear_line(arrays, message, tmp_path):
    path = tmp_path / "mine.npz"
    np.savez(path, **arrays) if arrays else path.write_text("1,2,3")
    (line,) = run(sys.executable, TRAIN, "--data", path, status=1).stderr.splitlines()
    assert message in line


def test_a_pytorch_model_learns_through_the_examples_op():
    output = run(sys.executable, ROOT / "examples/torch_layer.py", "--epochs", 8).stdout
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", output)[1]) >= 94

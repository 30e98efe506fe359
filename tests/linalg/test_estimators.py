"""scikit-learn's estimators that need factorisations give NumPy's results on our tensors."""

import sys
from pathlib import Path

import pytest
from support import required_device, run


@pytest.mark.parametrize(
    ("name", "dtype"), [("cpu", "float64"), pytest.param("vulkan", "float32", marks=pytest.mark.slow)]
)
def test_estimators_agree_with_numpy(name, dtype):
    """`cpu` stays the default device, so a tensor that is made without a device shows on `vulkan`."""
    required_device(name)
    assert run(sys.executable, Path(__file__).with_name("estimators.py"), name, dtype).stdout.count("agrees") == 6

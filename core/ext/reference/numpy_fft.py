"""The FFT of the `ndarray` backend: NumPy's pocketfft, which caches its own plans."""

from __future__ import annotations

import numpy as np

from ext import DispatchTensor
from ext.fft import Capability, Plans, Spec


class NumpyFft(Capability):
    """NumPy takes any strides."""

    def execute_view(self, x: DispatchTensor, spec: Spec, plans: Plans) -> DispatchTensor:
        return self.execute(x, spec, plans)

    def execute(self, x: DispatchTensor, spec: Spec, plans: Plans) -> DispatchTensor:
        function = getattr(np.fft, "i" * spec.inverse + "r" * (spec.kind != "c2c") + "fftn")
        with np.errstate(all="ignore"):
            found = function(self.array(x), spec.lengths, spec.axes, spec.norm)
        return self.tensor(found.astype(spec.result_dtype.dtype, copy=False), x)

"""The FFT, through SciPy's pocketfft. That keeps plans of its own, so ours hold none."""

from __future__ import annotations

from functools import cache
from typing import Any

from ext import DispatchTensor
from ext.backend import uninterrupted
from ext.fft import Capability, Plans, Spec

_WORTH_A_THREAD = 1 << 14  # points


@cache
@uninterrupted  # its extension modules cannot be imported a second time
def _library() -> Any:
    import scipy.fft

    return scipy.fft


class ScipyFft(Capability):
    """SciPy takes any strides, and is imported by the first transform."""

    def execute_view(self, x: DispatchTensor, spec: Spec, plans: Plans) -> DispatchTensor:
        return self.execute(x, spec, plans)

    def execute(self, x: DispatchTensor, spec: Spec, plans: Plans) -> DispatchTensor:
        library = _library()
        function = getattr(library, "i" * spec.inverse + "r" * (spec.kind != "c2c") + "fftn")
        workers = max(min(x.device.properties.compute_units, x.size // _WORTH_A_THREAD), 1)
        with library.set_backend("scipy", only=True):  # the backend in force may be ours
            return self.tensor(function(self.array(x), spec.lengths, spec.axes, spec.norm, workers=workers), x)

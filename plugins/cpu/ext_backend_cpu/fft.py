"""The FFT: our own where it is the faster, and otherwise SciPy's pocketfft, which keeps plans of its own."""

from __future__ import annotations

from functools import cache
from typing import Any

from ext import DispatchTensor
from ext.backend import uninterrupted
from ext.fft import Capability, Plans, Portable, Spec

_WORTH_A_THREAD = 1 << 14  # points
_WORTH_OURS = 1 << 13  # with fewer, a call's own cost decides, and pocketfft has nothing to compile


@cache
@uninterrupted  # its extension modules cannot be imported a second time
def _library() -> Any:
    import scipy.fft

    return scipy.fft


class CpuFft(Capability):
    """Both take any strides. SciPy is imported by the first transform that needs it."""

    def execute_view(self, x: DispatchTensor, spec: Spec, plans: Plans) -> DispatchTensor:
        return self.execute(x, spec, plans)

    def execute(self, x: DispatchTensor, spec: Spec, plans: Plans) -> DispatchTensor:
        from ext.fft import batched

        if x.size >= _WORTH_OURS and batched.serves(spec, x.device.properties):
            return Portable().execute(x, spec, plans)
        library = _library()
        function = getattr(library, "i" * spec.inverse + "r" * (spec.kind != "c2c") + "fftn")
        workers = max(min(x.device.properties.compute_units, x.size // _WORTH_A_THREAD), 1)
        with library.set_backend("scipy", only=True):  # the backend in force may be ours
            return self.tensor(function(self.array(x), spec.lengths, spec.axes, spec.norm, workers=workers), x)

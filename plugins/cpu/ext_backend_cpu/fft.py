"""The FFT, through SciPy's pocketfft. That keeps plans of its own, so ours hold none."""

from __future__ import annotations

from ext import DispatchTensor
from ext.fft import Capability, Plans, Spec

_WORTH_A_THREAD = 1 << 14  # points


class ScipyFft(Capability):
    """SciPy takes any strides, and is imported by the first transform."""

    def execute_view(self, x: DispatchTensor, spec: Spec, plans: Plans) -> DispatchTensor:
        return self.execute(x, spec, plans)

    def execute(self, x: DispatchTensor, spec: Spec, plans: Plans) -> DispatchTensor:
        import scipy.fft

        function = getattr(scipy.fft, "i" * spec.inverse + "r" * (spec.kind != "c2c") + "fftn")
        workers = max(min(x.device.properties.compute_units, x.size // _WORTH_A_THREAD), 1)
        with scipy.fft.set_backend("scipy", only=True):  # the backend in force may be ours
            return self.tensor(function(self.array(x), spec.lengths, spec.axes, spec.norm, workers=workers), x)

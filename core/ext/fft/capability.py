"""The contract for a backend's FFT, and its registration."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from ext.backend import shortage
from ext.dispatch import natives, watching
from ext.dispatch.declare import implements
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import KindMismatch, ShapeError, SpecError, Unsupported
from ext.fft.plans import PlanCache, Plans
from ext.fft.spec import Spec, validated
from ext.ops.conversion import copy
from ext.ops.creation import empty

OP = "ext.fft.transform"


class Capability(ABC):
    """A backend's FFT. It computes on the tensor's own device or raises `Unsupported`, and never writes to its input.

    >>> class Numpy(ext.fft.Capability):
    ...     def check(self, x, spec):
    ...         if (spec.kind, spec.inverse) != ("c2c", False):
    ...             raise ext.errors.Unsupported("only forward complex transforms")
    ...     def execute(self, x, spec, plans):
    ...         return self.tensor(np.fft.fftn(self.array(x), axes=spec.axes, norm=spec.norm), like=x)
    >>> ext.fft.register("my-host", Numpy())
    """

    def check(self, x: DispatchTensor, spec: Spec) -> None:
        """Refuse a borrowed input, before anything is copied."""

    def execute_view(self, x: DispatchTensor, spec: Spec, plans: Plans) -> DispatchTensor:
        """Transform a tensor with any strides. By default it is compacted on its own device first."""
        compact = x._layout.contiguous and not x._layout.offset * x.dtype.itemsize % 16
        return self.execute(x if compact else copy(x), spec, plans)

    @abstractmethod
    def execute(self, x: DispatchTensor, spec: Spec, plans: Plans) -> DispatchTensor:
        """Transform a contiguous tensor that starts at a multiple of 16 bytes. The result may have any strides."""

    @staticmethod
    def array(x: DispatchTensor, writable: bool = False) -> Any:
        """A tensor as its backend's own array, with no copy."""
        watching.tell("unseen")
        return natives.unwrap(x, writable)

    @staticmethod
    def tensor(array: Any, like: DispatchTensor) -> DispatchTensor:
        """A new array of the backend's own, as a tensor on the device of `like`."""
        buffer, layout = like.device.engine.from_native(array)
        return DispatchTensor(like.device, Storage(buffer), layout)


class Portable(Capability):
    """The FFT in the kernel language, for any backend that has a compiler.

    >>> ext.fft.register("my-gpu", ext.fft.Portable(), replace=True)  # in a plugin's `ext_implement`
    """

    def check(self, x: DispatchTensor, spec: Spec) -> None:
        if x.device.engine.compiler is None:
            raise Unsupported(f"fft: {x.device.backend} has no compiler, so it cannot run the portable FFT")

    def execute_view(self, x: DispatchTensor, spec: Spec, plans: Plans) -> DispatchTensor:
        return self.execute(x, spec, plans)  # kernels read any strides

    def execute(self, x: DispatchTensor, spec: Spec, plans: Plans) -> DispatchTensor:
        from ext.fft import batched, portable

        if batched.serves(spec, x.device.properties):
            return batched.transform(x if x._layout.contiguous else copy(x), spec, plans)
        for step in spec.split():
            x = portable.transform(x, step, plans)
        return x


def plans_for(x: DispatchTensor, cache: PlanCache | None) -> Plans:
    """The handle for a call's `cache=`."""
    if cache is not None and not isinstance(cache, PlanCache):
        raise KindMismatch(f"fft: cache must be an ext.fft.PlanCache or None, got {type(cache).__name__}")
    own = x.device.engine.cache
    return Plans("engine", own, own) if cache is None else Plans("caller", cache, own)


def register(backend: str, capability: Capability, *, replace: bool = False) -> None:
    """Register a backend's implementation of the one FFT op.

    >>> ext.fft.register("my-gpu", ext.fft.Portable(), replace=True)  # in a plugin's `ext_implement`
    """
    if not isinstance(capability, Capability):
        raise SpecError(f"ext.fft.register takes an instance of ext.fft.Capability, got {capability!r}")

    @implements(OP, backend, native=False, replace=replace)
    def transform(
        x: DispatchTensor, kind: Any, inverse: bool, norm: Any, axes: Any, lengths: Any, portable: bool, cache: Any
    ) -> DispatchTensor:
        spec = validated(kind, inverse, norm, tuple(axes), tuple(lengths), x.shape, x.dtype)
        chosen, plans = Portable() if portable else capability, plans_for(x, cache)
        if not x.size:
            return empty(spec.result_shape, dtype=spec.result_dtype, device=x.device)
        chosen.check(x, spec)
        try:
            result = chosen.execute_view(x, spec, plans)
        except MemoryError as error:
            result = shortage.recover(x.device, "fft", error, chosen.execute_view, x, spec, plans)
        if not isinstance(result, DispatchTensor) or (result.shape, result.dtype) != (
            spec.result_shape,
            spec.result_dtype,
        ):
            got = f"{result.dtype}{list(result.shape)}" if isinstance(result, DispatchTensor) else type(result).__name__
            raise ShapeError(
                f"fft: {type(chosen).__name__} gave {got}, not {spec.result_dtype}{list(spec.result_shape)}"
            )
        return result

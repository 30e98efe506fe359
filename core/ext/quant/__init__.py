"""Quantized tensors, which ops and kernels read while they are still packed."""

from ext.quant.packing import dequantize, quantize

__all__ = ["dequantize", "quantize"]

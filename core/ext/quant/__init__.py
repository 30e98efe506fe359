"""Quantized tensors, which ops and kernels read while they are still packed, and the files that hold weights."""

from ext.quant.act_order import sort_columns
from ext.quant.checkpoints import weight_names
from ext.quant.files import Weights, load, save
from ext.quant.quantizing import dequantize, quantize
from ext.quant.schemes import Scheme

__all__ = ["Scheme", "Weights", "dequantize", "load", "quantize", "save", "sort_columns", "weight_names"]

"""Ops for neural networks."""

from ext.nn.classification import cross_entropy, log_softmax, softmax
from ext.nn.normalisation import layer_norm, rms_norm
from ext.nn.paged_sdpa import paged_attention
from ext.nn.paging import paged_write
from ext.nn.rotary import rope
from ext.nn.sdpa import attention
from ext.nn.weighted import embedding, linear, routed_linear

__all__ = [
    "attention",
    "cross_entropy",
    "embedding",
    "layer_norm",
    "linear",
    "log_softmax",
    "paged_attention",
    "paged_write",
    "rms_norm",
    "rope",
    "routed_linear",
    "softmax",
]

"""Ops for neural networks."""

import typing as _typing

from ext.nn.activations import erf, gelu, relu, sigmoid, silu
from ext.nn.channels import batch_norm, group_norm
from ext.nn.classification import cross_entropy, log_softmax, softmax
from ext.nn.convolution import conv1d, conv2d, conv3d
from ext.nn.linear_layers import embedding, linear, routed_linear
from ext.nn.normalisation import layer_norm, rms_norm
from ext.nn.padding import pad
from ext.nn.paged_sdpa import paged_attention
from ext.nn.paging import paged_write
from ext.nn.pooling import avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d
from ext.nn.rotary import rope
from ext.nn.sdpa import attention
from ext.nn.training import adamw, dropout
from ext.suggestions import refusing as _refusing

__all__ = [
    "adamw",
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "conv1d",
    "conv2d",
    "conv3d",
    "cross_entropy",
    "dropout",
    "embedding",
    "erf",
    "gelu",
    "group_norm",
    "layer_norm",
    "linear",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "pad",
    "paged_attention",
    "paged_write",
    "relu",
    "rms_norm",
    "rope",
    "routed_linear",
    "sigmoid",
    "silu",
    "softmax",
]

if not _typing.TYPE_CHECKING:  # a type checker should still report a misspelt name
    __getattr__ = _refusing(__name__)

"""Ops for neural networks."""

from ext.nn.classification import cross_entropy, log_softmax, softmax

__all__ = ["cross_entropy", "log_softmax", "softmax"]

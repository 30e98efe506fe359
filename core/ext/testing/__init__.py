"""Checks for users' ops, and the conformance suite that `ext check` runs on a backend."""

from ext.reference.interpreter import interpret
from ext.testing.checks import CheckFailed, assert_close, check_gradients, check_op
from ext.testing.suite import Case, Outcome, cases, missing_primitives

__all__ = [
    "Case",
    "CheckFailed",
    "Outcome",
    "assert_close",
    "cases",
    "check_gradients",
    "check_op",
    "interpret",
    "missing_primitives",
]

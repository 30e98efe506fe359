"""Hints for users who come from other libraries: our name for a missing function, and how to pass their arrays."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import NoReturn

_LIBRARIES = ("ext", "ext.linalg", "ext.nn", "ext.fft", "ext.random")

# NumPy's, SciPy's and PyTorch's names, by what replaces them.
_REPLACED = {
    "ext.asarray": "array tensor as_tensor from_numpy asanyarray ascontiguousarray",
    "ext.Tensor": "ndarray Array",
    "ext.concat": "concatenate cat hstack vstack append",
    "ext.permute_dims": "transpose permute",
    "ext.moveaxis": "swapaxes movedim rollaxis",
    "ext.expand_dims": "unsqueeze",
    "ext.unstack": "unbind",
    "ext.split": "array_split chunk hsplit vsplit",
    "ext.reshape(x, -1)": "ravel flatten",
    "x.copy()": "copy clone",
    "ext.matmul": "dot mm bmm",
    "ext.vecdot": "inner vdot",
    "ext.pow": "power",
    "ext.remainder": "mod",
    "ext.abs": "absolute fabs",
    "ext.clip": "clamp",
    "ext.round": "rint around",
    "ext.conj": "conjugate",
    "ext.divide": "true_divide div",
    "ext.multiply": "mul",
    "ext.subtract": "sub",
    "ext.max": "amax",
    "ext.min": "amin",
    "ext.mean": "average adaptive_avg_pool2d",
    "ext.cumulative_sum": "cumsum",
    "ext.cumulative_prod": "cumprod",
    "ext.unique_values": "unique",
    "ext.nonzero": "argwhere flatnonzero",
    "ext.take": "index_select",
    "ext.take_along_axis": "gather take_along_dim",
    "ext.eye": "identity",
    "ext.allclose": "isclose array_equal",
    "ext.bitwise_invert": "invert bitwise_not",
    "ext.bitwise_left_shift": "left_shift",
    "ext.bitwise_right_shift": "right_shift",
    "ext.bool": "bool_",
    "ext.float64": "double",
    "ext.int64": "long int_ intp",
    "ext.result_type": "promote_types",
    "ext.random.normal": "randn",
    "ext.random.uniform": "rand",
    "ext.random.integers": "randint",
    "ext.random.key": "seed manual_seed default_rng PRNGKey",
    "ext.linalg.diagonal": "diag",
    "ext.linalg.vector_norm or ext.linalg.matrix_norm": "norm",
    "ext.linalg.pinv(a) @ b": "lstsq",
    "ext.linalg.solve": "solve_triangular cho_solve cholesky_solve lu_solve",
    "ext.linalg.inv": "inverse",
    "ext.linalg.slogdet": "logdet",
    "ext.nn.sigmoid": "expit",
    "ext.nn.silu": "swish",
    "ext.nn.attention": "scaled_dot_product_attention",
    "ext.nn.adamw": "AdamW adam",
    **{f"ext.a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}

_METHODS = """abs argsort clamp clip clone conj cumprod cumsum diagonal dot imag nonzero permute prod ravel real repeat
round sort swapaxes take trace unsqueeze"""


@functools.lru_cache(maxsize=256)
def _instead(name: str) -> str | None:
    import difflib

    known = {old: new for new, olds in _REPLACED.items() for old in olds.split()}
    if name not in known:
        known |= {each: f"{home}.{each}" for home in _LIBRARIES[::-1] for each in importlib.import_module(home).__all__}
    return next((known[close] for close in difflib.get_close_matches(name, known, 1, 0.8)), None)


class MissingName(AttributeError):
    """It takes a module's name, or None for a tensor, and the attribute's.

    The hint is looked for only when the message is read, since libraries probe for many names with `hasattr`.
    """

    def __str__(self) -> str:
        owner, name = self.args
        instead = None if name.startswith("_") else _instead(name)
        subject = "a tensor" if owner is None else f"module {owner!r}"
        return f"{subject} has no attribute {name!r}" + f"; use {instead}" * bool(instead)


def not_a_tensor(value: object) -> str:
    """The end of the message for an argument that should be a tensor: its type, and the remedy."""
    library = type(value).__module__.partition(".")[0].removesuffix("lib")
    if library in ("torch", "jax"):
        return f"a {library} array; convert it with ext.asarray, or wrap the op with ext.interop.to_{library}"
    return f"{type(value).__name__}; convert it with ext.asarray"


def refusing(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a module."""

    def refuse(name: str) -> NoReturn:
        raise MissingName(module, name)

    return refuse


def hint_at_functions(cls: type) -> None:
    """Give a class of tensors a hint for each method that other libraries have.

    A `__getattr__` would cover every name, but it makes CPython slower at reading all the other attributes.
    """

    def refuse(name: str, tensor: object) -> NoReturn:
        raise MissingName(None, name)

    for name in _METHODS.split():
        setattr(cls, name, property(functools.partial(refuse, name), doc="Missing. Its error names the function."))

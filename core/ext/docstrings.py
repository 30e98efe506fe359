"""The examples in the docstrings of functions that are declared from a table."""

from __future__ import annotations

# An elementwise function's name -> a list for each argument, and the result. `ext` and `kl` share a row.
_ELEMENTWISE = {
    "abs": ("[-2, 3]", "[2, 3]"),
    "acos": ("[0.0, 1.0]", "[1.5708, 0.0]"),
    "acosh": ("[1.0, 2.0]", "[0.0, 1.317]"),
    "add": ("[1, 2]", "[10, 20]", "[11, 22]"),
    "asin": ("[0.0, 1.0]", "[0.0, 1.5708]"),
    "asinh": ("[0.0, 1.0]", "[0.0, 0.8814]"),
    "atan": ("[0.0, 1.0]", "[0.0, 0.7854]"),
    "atan2": ("[1.0, 1.0]", "[1.0, -1.0]", "[0.7854, 2.3562]"),
    "atanh": ("[0.0, 0.5]", "[0.0, 0.5493]"),
    "bitwise_and": ("[12, 5]", "[10, 1]", "[8, 1]"),
    "bitwise_invert": ("[0, 5]", "[-1, -6]"),
    "bitwise_left_shift": ("[1, 1]", "[3, 64]", "[8, 0]"),
    "bitwise_or": ("[12, 5]", "[10, 1]", "[14, 5]"),
    "bitwise_right_shift": ("[8, -8]", "[2, 64]", "[2, -1]"),
    "bitwise_xor": ("[12, 5]", "[10, 1]", "[6, 4]"),
    "ceil": ("[-1.5, 1.5]", "[-1.0, 2.0]"),
    "clz": ("np.uint32([1, 255])", "[31, 24]"),
    "conj": ("[1 + 2j]", "[(1-2j)]"),
    "copysign": ("[2.0, -3.0]", "[-1.0, 1.0]", "[-2.0, 3.0]"),
    "cos": ("[0.0, ext.pi]", "[1.0, -1.0]"),
    "cosh": ("[0.0, 1.0]", "[1.0, 1.5431]"),
    "divide": ("[1, 6]", "[2, 3]", "[0.5, 2.0]"),
    "equal": ("[1, 2, 3]", "[2, 2, 2]", "[False, True, False]"),
    "erf": ("[0.0, 1.0]", "[0.0, 0.8427]"),
    "exp": ("[0.0, 1.0]", "[1.0, 2.7183]"),
    "exp2": ("[-1.0, 3.0]", "[0.5, 8.0]"),
    "expm1": ("[0.0, 1.0]", "[0.0, 1.7183]"),
    "floor": ("[-1.5, 1.5]", "[-2.0, 1.0]"),
    "floor_divide": ("[7, -7]", "[2, 2]", "[3, -4]"),
    "fmod": ("[7.0, -7.0]", "[3.0, 3.0]", "[1.0, -1.0]"),
    "greater": ("[1, 2, 3]", "[2, 2, 2]", "[False, False, True]"),
    "greater_equal": ("[1, 2, 3]", "[2, 2, 2]", "[False, True, True]"),
    "hypot": ("[3.0, 5.0]", "[4.0, 12.0]", "[5.0, 13.0]"),
    "imag": ("[1 + 2j]", "[2.0]"),
    "isfinite": ("[1.0, ext.inf, ext.nan]", "[True, False, False]"),
    "isinf": ("[1.0, ext.inf, ext.nan]", "[False, True, False]"),
    "isnan": ("[1.0, ext.inf, ext.nan]", "[False, False, True]"),
    "less": ("[1, 2, 3]", "[2, 2, 2]", "[True, False, False]"),
    "less_equal": ("[1, 2, 3]", "[2, 2, 2]", "[True, True, False]"),
    "log": ("[1.0, ext.e]", "[0.0, 1.0]"),
    "log10": ("[1.0, 100.0]", "[0.0, 2.0]"),
    "log1p": ("[0.0, 1.0]", "[0.0, 0.6931]"),
    "log2": ("[1.0, 8.0]", "[0.0, 3.0]"),
    "logaddexp": ("[0.0, 500.0]", "[0.0, 500.0]", "[0.6931, 500.6931]"),
    "logical_and": ("[0, 1, 1]", "[0, 0, 1]", "[False, False, True]"),
    "logical_not": ("[0, 5]", "[True, False]"),
    "logical_or": ("[0, 1, 1]", "[0, 0, 1]", "[False, True, True]"),
    "logical_xor": ("[0, 1, 1]", "[0, 0, 1]", "[False, True, False]"),
    "maximum": ("[1, 5]", "[3, 3]", "[3, 5]"),
    "minimum": ("[1, 5]", "[3, 3]", "[1, 3]"),
    "multiply": ("[1, 2]", "[10, 20]", "[10, 40]"),
    "negative": ("[-2, 3]", "[2, -3]"),
    "not_equal": ("[1, 2, 3]", "[2, 2, 2]", "[True, False, True]"),
    "popcount": ("np.uint32([1, 255])", "[1, 8]"),
    "positive": ("[-2, 3]", "[-2, 3]"),
    "pow": ("[2.0, 9.0]", "[3.0, 0.5]", "[8.0, 3.0]"),
    "real": ("[1 + 2j]", "[1.0]"),
    "reciprocal": ("[2.0, 4.0]", "[0.5, 0.25]"),
    "remainder": ("[7, -7]", "[3, 3]", "[1, 2]"),
    "round": ("[1.5, 2.5]", "[2.0, 2.0]"),
    "rsqrt": ("[4.0, 16.0]", "[0.5, 0.25]"),
    "sign": ("[-2, 0, 3]", "[-1, 0, 1]"),
    "signbit": ("[-0.0, 0.0]", "[True, False]"),
    "sin": ("[0.0, ext.pi / 2]", "[0.0, 1.0]"),
    "sinh": ("[0.0, 1.0]", "[0.0, 1.1752]"),
    "sqrt": ("[4.0, 9.0]", "[2.0, 3.0]"),
    "square": ("[-2, 3]", "[4, 9]"),
    "subtract": ("[10, 20]", "[1, 2]", "[9, 18]"),
    "tan": ("[0.0, ext.pi / 4]", "[0.0, 1.0]"),
    "tanh": ("[0.0, 1.0]", "[0.0, 0.7616]"),
    "trunc": ("[-1.5, 1.5]", "[-1.0, 1.0]"),
    "where": ("[True, False]", "[1, 2]", "[10, 20]", "[1, 20]"),
}


def with_example(doc: str, *lines: str) -> str:
    """A docstring that ends in a doctest: some statements, and the last one's output."""
    *statements, output = lines
    return "\n".join([doc, "", *(">>> " + each.replace("\n", "\n... ") for each in statements), output])


def for_op(name: str, doc: str) -> str:
    """The docstring of the elementwise op `ext.name`, from the first paragraph of `doc`."""
    *inputs, output = _ELEMENTWISE[name]
    return with_example(doc.partition("\n\n")[0], f"ext.{name}({_tensors(inputs)}).tolist()", output)


def for_kernel_function(name: str, doc: str) -> str:
    """The docstring of the maths function `kl.name`."""
    *inputs, output = _ELEMENTWISE[name]
    names = ", ".join("xy"[: len(inputs)])
    return with_example(
        doc, f"f = kl.elementwise(lambda {names}: kl.{name}({names}))", f"f({_tensors(inputs)}).tolist()", output
    )


def _tensors(inputs: list[str]) -> str:
    return ", ".join(f"ext.asarray({each})" for each in inputs)

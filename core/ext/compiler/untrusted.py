"""Makes untrusted IR memory-safe: it can access only its own buffers, and cannot read uninitialised memory.

Nothing here bounds how long a kernel runs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import attrs

from ext import dtypes
from ext.compiler import opcodes, serial
from ext.compiler.build import assign, break_if, cast, const, emit, get, into, loop, var
from ext.compiler.ir import Block, Kernel, Node, walk
from ext.compiler.rewrite import rewrite
from ext.compiler.uniformity import check_convergence
from ext.errors import CompileError, OutOfBounds

MAX_TEXT = 1 << 24
_MAX_NESTING = 100
_LOWERED = frozenset({"read", "read_words", "write", "write_words", "hardware_group", "udiv", "urem"}) | {
    "from_half",
    "to_half",
    "to_bfloat",
    "from_e4m3",
}
# `verify` has checked these opcodes' attributes. Any other attribute must be None or a bool, as it may be printed.
_WITH_ATTR = opcodes.LEAVES - {"view"} | {"thread_id", "group_id", "atomic", "subgroup_reduce", "extract", "reduce"}
_WITH_ATTR |= {"pick", "dot4", "matrix", "matrix_store"}
_STATEMENTS = frozenset({"store", "set", "if", "loop", "break", "barrier", "prefetch", "matrix_add", "matrix_store"})


def admit(text: str, name: str = "kernel") -> Kernel:
    """Read a serialised kernel. All its accesses become checked, and its shared and local arrays start as zeros."""
    if len(text) > MAX_TEXT:
        raise CompileError(f"{name}: a serialised kernel has at most {MAX_TEXT} characters")
    kernel = serial.loads(text, name)
    problem = next(_problems(kernel), None)
    if problem:
        raise CompileError(f"invalid IR in {name}: {problem}")
    check_convergence(kernel)

    def checked(old: Node, args: Sequence[Node]) -> Node | None:
        return Node("view", old.dtype, args=tuple(args), attr=True) if old.op == "view" else None

    kernel = rewrite(kernel, checked)
    with into([]) as start:
        for array in kernel.arrays:
            _clear(array, kernel)
        if kernel.array_bytes("shared"):
            emit("barrier")
    return attrs.evolve(kernel, body=start + kernel.body)


def _clear(array: Node, kernel: Kernel) -> None:
    flat = Node("view", array.dtype, args=(array, *(const(n, kernel.index) for n in (0, array.attr, 1))), attr=True)
    shared = array.op == "shared"
    counter = var(cast(emit("local_index", dtype=dtypes.int32), kernel.index) if shared else const(0, kernel.index))
    with loop():
        position = get(counter)
        break_if(position >= array.attr)
        emit("store", flat, const(0, array.dtype), position, attr=True)
        assign(counter, position + (kernel.group_size(1) if shared else 1))


def _nesting(block: Block) -> int:
    level, depth = [block], 0
    while level and depth <= _MAX_NESTING:
        level, depth = [inner for each in level for node in each for inner in node.blocks], depth + 1
    return depth


def _problems(kernel: Kernel) -> Iterator[str]:
    group, parameters = kernel.group, (*kernel.buffers, *kernel.scalars)
    if kernel.index not in (dtypes.int32, dtypes.int64) or len(set(parameters)) < len(parameters):
        yield "its parameters are wrong"
    if any(node.op != "buffer" or node.attr not in ("read", "write") for node in kernel.buffers):
        yield "its buffers are wrong"
    if not 0 < len(kernel.extents) <= 64 or any(
        n not in kernel.scalars or n.dtype is not kernel.index for n in kernel.extents
    ):
        yield "its extents are wrong"
    if group is not None and (len(group) != len(kernel.extents) or any(type(n) is not int or n < 1 for n in group)):
        yield "its group shape is wrong"
    if _nesting(kernel.body) > _MAX_NESTING:
        yield f"it nests more than {_MAX_NESTING} deep"
    nodes = list(walk(kernel.body))
    leaves = {leaf for node in nodes for arg in node.args if arg.op in opcodes.LEAVES for leaf in (arg, *arg.args)}
    for node in (*nodes, *leaves, *parameters):
        if not _is_sound(node, kernel):
            yield f"{node!r} cannot appear in a kernel before lowering"


def _is_sound(node: Node, kernel: Kernel) -> bool:
    op, attr = node.op, node.attr
    if (
        op in _LOWERED | opcodes.INTRINSICS
        or type(node.width) is not int
        or (node.dtype is dtypes.void) != (op in _STATEMENTS)
    ):
        return False
    if node.dtype.is_complex or not (op in _WITH_ATTR or attr is None or type(attr) is bool):
        return False
    if kernel.group is None and (op in ("shared", "barrier", "local_index", "subgroup_id") or op in opcodes.SUBGROUP):
        return False
    # Only these take memory, a view, a variable or an accumulator, and only in the places that `verify` checks.
    handles = {"view": 1, "get": 1, "set": 1, "matrix_add": 5, "matrix_store": 3}.get(op, 0)
    accesses = op in ("load", "store", "inside", "atomic", "prefetch")
    opaque = opcodes.MEMORIES | {"view", "var", "matrix"}
    operands = node.args[2::2] if op.startswith("matrix_") else node.args[handles + accesses :]
    if any(arg.op in opaque or arg.dtype is dtypes.void for arg in operands):
        return False
    if accesses:
        view, values = node.args[0], node.args[1 : len(node.args) - (len(node.args[0].args) // 2 - 1)]
        typed = all(each.dtype is view.dtype for each in (*values, *[node] * (op in ("load", "atomic"))))
        vector = any(each.width > 1 for each in (node, *values))
        if op == "atomic":
            bitwise = attr in ("and", "or", "xor") and not view.dtype.is_integer
            return typed and not vector and view.dtype.bits >= 32 and view.args[0].op != "local" and not bitwise
        return typed and not (vector and len(view.args) == 2) and (op != "inside" or node.dtype is dtypes.bool)
    match op:
        case "scalar":
            return node.width == 1 and type(attr) is int and attr > 0 and attr.bit_count() == 1
        case "const":
            return not node.dtype.is_integer or dtypes.fits(attr, node.dtype)
        case "buffer" | "shared" | "local":
            return node.width == 1 and (op == "buffer" or attr < 1 << 24)
        case "thread_id" | "group_id" | "extract":
            return type(attr) is int
        case "matrix":
            return len(attr) == 2
        case "matrix_add" | "matrix_store":
            return all(extent.attr > 0 for view in node.args[1::2] for extent in view.args[2:5])
        case "shuffle" | "subgroup_reduce":
            return node.dtype.bits >= 32
        case "bitcast":
            return dtypes.bool not in (node.dtype, node.args[0].dtype)
    return True


def views_of(kernel: Kernel) -> list[Node]:
    """Every view that a kernel uses."""
    return list(dict.fromkeys(arg for node in walk(kernel.body) for arg in node.args if arg.op == "view"))


def check_launch(kernel: Kernel, views: Sequence[Node], sizes: Sequence[int], parameters: bytes) -> tuple[int, ...]:
    """Prove that these scalars keep each view inside its memory, given the buffers' bytes. Returns the extents."""
    if len(parameters) != kernel.parameters.size or len(sizes) != len(kernel.buffers):
        raise OutOfBounds(f"{kernel.name}: the launch has the wrong number of buffers or scalars")
    given = dict(zip(kernel.scalars, kernel.parameters.unpack(parameters)))
    extents, limit = tuple(given[extent] for extent in kernel.extents), (1 << kernel.index.bits - 1) - (1 << 24)
    if any(scalar.dtype.is_integer and value % scalar.attr for scalar, value in given.items()):
        raise OutOfBounds(f"{kernel.name}: a scalar is not the multiple that the kernel takes it for")
    if min(extents) < 0 or math.prod(extents) * kernel.group_size(1) > limit:
        raise OutOfBounds(f"{kernel.name}: the extents {extents} do not fit its indices")
    lengths = {buffer: size // buffer.dtype.itemsize for buffer, size in zip(kernel.buffers, sizes)}
    for view in views:
        offset, *numbers = (given.get(arg, arg.attr) for arg in view.args[1:])
        shape, strides = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
        reach = [(extent - 1) * stride for extent, stride in zip(shape, strides)]
        first, last = offset + sum(min(step, 0) for step in reach), offset + sum(max(step, 0) for step in reach)
        length = min(lengths.get(view.args[0], view.args[0].attr), limit)
        if not all(0 <= extent <= limit for extent in shape) or (all(shape) and not 0 <= first <= last < length):
            raise OutOfBounds(f"{kernel.name}: a view of shape {tuple(shape)} reaches outside its {length} elements")
    return extents

"""Checks that a kernel, before or after lowering, is well scoped and well typed."""

from __future__ import annotations

from ext import dtypes
from ext.compiler import opcodes
from ext.compiler.ir import Block, Kernel, Node
from ext.errors import CompileError

_SCALAR_DTYPES = (dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64, dtypes.float32, dtypes.float64)


def verify(kernel: Kernel) -> None:
    """Raise `CompileError` at the first instruction that breaks the rules of `opcodes`."""
    visible = {*kernel.buffers, *kernel.scalars}

    def fail(node: Node, problem: str) -> CompileError:
        return CompileError(f"invalid IR in {kernel.name}: {node!r} of {list(node.args)} {problem}", node.trace)

    def use(user: Node, node: Node) -> None:
        if node in visible:
            return
        if node.op not in ("const", "shared", "local", "view"):
            raise fail(user, f"uses {node!r} outside its scope")
        check(node)

    def check(node: Node) -> None:
        for arg in node.args:
            use(node, arg)
        if len(node.blocks) != {"if": 2, "loop": 1}.get(node.op, 0) or not _well_typed(node, kernel):
            raise fail(node, "is ill-typed")
        visible.add(node)

    def check_block(block: Block, in_loop: bool) -> None:
        for node in block:
            if node.op in opcodes.LEAVES or (node.op == "break" and not (in_loop and node is block[-1])):
                raise fail(node, "cannot stand here")
            check(node)
            for inner in node.blocks:
                check_block(inner, in_loop or node.op == "loop")
        visible.difference_update(block)

    for scalar in kernel.scalars:
        if scalar.op != "scalar" or scalar.dtype not in _SCALAR_DTYPES:
            raise fail(scalar, "is no launch parameter")
    check_block(kernel.body, in_loop=False)


def _same(*nodes: Node) -> bool:
    return all(node.dtype is nodes[0].dtype and node.width == nodes[0].width for node in nodes)


def _is(node: Node, dtype: dtypes.DType, width: int = 1) -> bool:
    return node.dtype is dtype and node.width == width


def _well_typed(node: Node, kernel: Kernel) -> bool:
    op, args = node.op, node.args
    if node.width not in (1, 2, 4, 8, 16, 32, 64) or node.dtype.is_complex:
        return False
    if op in opcodes.ARITHMETIC:
        count, categories = opcodes.ARITHMETIC[op]
        if len(args) != count or args[0].dtype.category not in categories or args[0].dtype.is_narrow_float:
            return False
        result = dtypes.bool if op in opcodes.COMPARISONS else args[0].dtype
        return _same(*args) and _is(node, result, args[0].width)
    if op in opcodes.INTRINSICS:  # only our own libraries write these
        return all(arg.width == 1 for arg in args) and node.width == (4 if op == "ldmatrix" else 1)
    if op.startswith("matrix"):
        return _matrix_access(node, kernel)
    if args and args[0].op == "view":
        return _view_access(node, kernel)
    if args and args[0].op in opcodes.MEMORIES and op != "view":
        return _flat_access(node, kernel)
    match op, args:
        case "const", ():
            return type(node.attr) is (float if node.dtype.is_float else int if node.dtype.is_integer else bool)
        case "shared" | "local", ():
            return type(node.attr) is int and node.attr > 0
        case "view", (memory, _, *rest):
            sizes = all(_is(arg, kernel.index) and arg.op in ("const", "scalar") for arg in args[1:])
            return memory.op in opcodes.MEMORIES and _same(node, memory) and len(rest) % 2 == 0 and sizes
        case "thread_id" | "group_id", ():
            grouped = kernel.group is not None
            return _is(node, kernel.index) and node.attr in range(len(kernel.extents)) and grouped == (op == "group_id")
        case "local_index" | "subgroup_id", ():
            return _is(node, dtypes.int32)
        case "hardware_group", ():
            return _is(node, dtypes.uint32) and node.attr in range(3)
        case "select", (condition, a, b):
            return _is(condition, dtypes.bool, node.width) and _same(node, a, b)
        case "cast", (value,):
            return value.width == node.width
        case "bitcast", (value,):
            return (value.width, value.dtype.bits) == (node.width, node.dtype.bits)
        case "from_half" | "from_e4m3", (value,):
            return _is(value, dtypes.uint32, node.width) and node.dtype is dtypes.float32
        case "to_half" | "to_bfloat", (value,):
            return _is(value, dtypes.float32, node.width) and node.dtype is dtypes.uint32
        case "splat" | "pack", _:
            return len(args) == (node.width if op == "pack" else 1) and all(_is(arg, node.dtype) for arg in args)
        case "extract" | "reduce", (vector,):
            choices = range(vector.width) if op == "extract" else opcodes.REDUCTIONS
            return _is(node, vector.dtype) and node.attr in choices
        case "pick", (vector,):
            lanes = node.attr if type(node.attr) is tuple else ()
            within = all(type(lane) is int and 0 <= lane < vector.width for lane in lanes)
            return node.dtype is vector.dtype and len(lanes) == node.width and within
        case "lookup", (table, index):
            return node.dtype is table.dtype is dtypes.float32 and _is(index, dtypes.uint32, node.width)
        case "dot4", (total, _, _, *others):
            words = len(others) % 2 == 0 and all(_is(each, dtypes.uint32, node.width) for each in node.args[1:])
            return words and node.attr in opcodes.BYTE_KINDS and node.dtype is dtypes.int32 and _same(node, total)
        case "get", (variable,):
            return variable.op == "var" and _same(node, variable)
        case "set", (variable, value):
            return variable.op == "var" and _same(variable, value)
        case "if", (condition,):
            return _is(condition, dtypes.bool)
        case "shuffle", (value, lane):
            return _is(value, node.dtype) and node.width == 1 and _is(lane, dtypes.int32)
        case "subgroup_reduce", (value,):
            return _is(value, node.dtype) and node.width == 1 and node.attr in ("add", "min", "max")
        case "var" | "loop" | "break" | "barrier", ():
            return True
    return False


def _view_access(node: Node, kernel: Kernel) -> bool:
    view, *rest = node.args
    count = {"load": 0, "inside": 0, "prefetch": 0, "store": 1, "atomic": 1 + (node.attr == "compare_exchange")}.get(
        node.op
    )
    if count is None or len(rest) != count + len(view.args) // 2 - 1:
        return False
    if count and view.args[0].attr == "read":
        return False
    if node.op == "atomic" and node.attr not in opcodes.ATOMICS:
        return False
    values = [node] if node.op == "load" else rest[:count]
    # After the narrowing pass, a small element is held in a 32-bit value.
    typed = all(value.dtype is view.dtype or view.dtype.bits < value.dtype.bits == 32 for value in values)
    return typed and all(_is(index, kernel.index) for index in rest[count:])


def _flat_access(node: Node, kernel: Kernel) -> bool:
    counts = {"prefetch": 3, "read": 3, "read_words": 3, "write": 4, "write_words": 4}
    count = 4 + (node.attr == "compare_exchange") if node.op == "atomic" else counts.get(node.op)
    if len(node.args) != count:
        return False
    return (_is(node.args[1], kernel.index) or _is(node.args[1], dtypes.int64)) and node.args[2].dtype is dtypes.bool


def _matrix_access(node: Node, kernel: Kernel) -> bool:
    if node.op == "matrix":
        sizes = type(node.attr) is tuple and all(type(n) is int and 0 <= n <= 1024 for n in node.attr)
        return _is(node, dtypes.float32) and not node.args and sizes and len(node.attr) in (2, 3) and all(node.attr[:2])
    if len(node.args) != {"matrix_add": 5, "matrix_store": 3}.get(node.op) or node.args[0].op != "matrix":
        return False
    (rows, columns, *lowered), places = node.args[0].attr, node.args[1::2]
    if not all(_is(index, kernel.index) for index in node.args[2::2]):
        return False
    if lowered:
        return all(memory.op == "shared" for memory in places)
    if not all(view.op == "view" and view.args[0].op == "shared" and len(view.args) == 8 for view in places):
        return False
    if not all(arg.op == "const" for view in places for arg in view.args[1:]):
        return False
    first, last = ([extent.attr for extent in view.args[3:5]] for view in (places[0], places[-1]))
    if node.op == "matrix_store":
        fits = type(node.attr) is int and 0 <= node.attr <= rows - first[0]
        return places[0].dtype is dtypes.float32 and first[1] == columns and fits
    return _same(*places) and places[0].dtype.is_float and (first[0], first[1], last[1]) == (rows, last[0], columns)

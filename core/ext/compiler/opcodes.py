"""The IR's instruction set: what each opcode takes and means.

A value has a dtype and a width; width 1 is a scalar. Arithmetic takes operands of one dtype and width.
Floats under 32 bits are only moved, cast and bit-cast, and complex numbers are pairs of floats.

Leaves belong to no block, and may be used anywhere:

    const                       attr: a Python number, in every lane
    scalar                      a launch parameter; attr: a power of two that divides it
    buffer                      device memory, 16-byte aligned; attr: "read" or "write" (which may read too)
    shared, local               memory of one group or one thread, 16-byte aligned; attr: its length
    view(memory, offset, *shape, *strides)     counted in elements; attr: whether accesses are checked

Thread identity:

    thread_id, group_id         attr: the axis. A kernel without a group shape has only thread_id
    local_index, subgroup_id    int32; the thread's row-major position in its group, and that // subgroup size

Memory. A vector runs along the last axis. Outside a checked view a lane reads 0 and writes nothing:

    load(view, *index)          attr: True where reading outside is intended
    inside(view, *index)        which lanes lie in the view
    store(view, value, *index)  attr: True where writing outside is intended
    atomic(view, value, [expected,] *index)    attr: one of ATOMICS; yields the old value
    prefetch(view, *index)      a hint that this place, which may lie anywhere, will soon be read
    var, get(var), set(var, value)             a var starts at zero each time its declaration runs

Control flow and cooperation:

    if(condition)               blocks: then, else
    loop                        blocks: the body, repeated until a break. A body that ends in `break` runs once
    break                       leaves the innermost loop, and ends its block
    barrier                     orders shared and buffer memory within the group
    shuffle(value, lane)        the value of another lane in the subgroup; 0 where there is no such lane
    subgroup_reduce(value)      attr: "add", "min" or "max"
    report(*scalars)            attr: ("print" or "assert", a template for `str.format`). Only the interpreter sees it

Vectors:

    splat(x), pack(*lanes), extract(v) (attr: the lane), reduce(v) (attr: one of REDUCTIONS)
    pick(v)                     attr: for each lane of the result, the lane of v that it takes
    lookup(table, index)        for each uint32 lane of index, that lane of the float32 table, modulo its width
    dot4(sum, a, b, ...)        in each lane, an int32 sum plus the four products of the bytes of each pair of uint32s.
                                Those of b are int8. attr: those of a, one of BYTE_KINDS, of which "uint7" may hold 128.
                                Where it is quick, `Properties.intrinsics` has "dot4." and the kind

Tensor cores. A whole subgroup runs these with equal operands. Their views are of shared memory, with three axes of
constant size: a block, its rows and its columns. A block index that is out of range means the last:

    matrix                      attr: (rows, columns). An opaque float32 accumulator, zero each time this runs
    matrix_add(matrix, a, i, b, j)      adds the product of block i of a and block j of b
    matrix_store(matrix, view, i)       fills block i with the accumulator's rows from attr on

Intrinsics. Lowering keeps them, so a library emits them only where `Properties.intrinsics` has their family, and has
another way for other targets. A dtype in an attr is the name of a 16-bit float, and a uint32 holds a pair of those.

    pair(low, high), pair_fma(a, b, c)      [pair] attr: the dtype. Two float32, rounded; a * b + c on each half
    pair_bytes(a, b, choice)    [pair] the bytes of a and then b that the four low nibbles of choice name, from 0 to 7.
                                With 8 added, the byte is eight copies of that one's top bit

No backend of this project has the families "fragments" and "ring", and the core emits none of these:

    pair_add(a, b)              attr: the dtype. The sums of two pairs
    fragments                   attr: (rows, columns). Zeroed float32 sums of a subgroup of 32, whose lane l holds
                                rows l // 4 + 8i, and the two columns from 2 * (l % 4) + 8j
    fragments_add(f, *a, *b)    attr: (dtype, row, column). Adds a 16x16 times a 16x8 matrix there, of 4 and 2 pairs
    fragments_wait(f), fragments_get(f)     ends `ring_multiply`; attr: (row, column) from the lane's first
    ring(shared, limit, buffer, offset, *shape, *strides)     attr: (dtype, blocks, rows, columns, axis, tensor map?).
                                Blocks in a layout of the target's choice, for boxes of a tensor's last two axes. The
                                tensor is 16-byte aligned, and `axis` ends at `limit` at the latest
    ring_fill(ring, block, *index)          the group starts copying a box, with zeros beyond the tensor
    ring_wait(block, *rings)    the group waits for a block's one fill. attr: each ring's later fills, at most
    ring_multiply(f, a, b, block, row, column)     adds the subgroup's part of two blocks' product; attr: for each,
                                whether its rows are the summed axis. It may go on reading until the next one returns

Block kernels are lowered to these small ones, each under the family in brackets. A place is a flat view of shared
uint32 and an index into it. Accumulators are `var`s, updated in place.

    mma(*sums, *a, *b)          [mma] attr: a position in `Properties.matrix`. That instruction, on registers in its
                                layouts; `a` and `b` are words that pack consecutive elements
    ldmatrix(place)             [ldmatrix] four words. Lanes 8j to 8j + 7 name the 16-byte rows of matrix j, and lane l
                                gets word l % 4 of row l // 4. attr: whether each matrix of halves is transposed first
    mma_load(place)             [mma_load] one word of an operand of `mma`. The subgroup names the matrix's first
                                element. attr: the instruction; the side; the words from one line of the matrix to the
                                next; whether its rows are those lines; and which word. A matrix's words come in order
    wgmma(place of b, place of a or its 4 words, *sums)      [wgmma] four subgroups start 64 x N x k; a thread has
                                N / 2 sums. attr: the dtype; whether the sums start from zero; then for a and for b the
                                swizzle's bytes (0 for registers), whether the summed axis is the slow one, the bytes
                                between panels, and the bytes from the place to the first element
    wgmma_fence(*registers), wgmma_commit, wgmma_wait(*sums)     begin a batch, end it, and wait until at most attr
                                batches still run. Until then nothing may touch their sums, or write what they read
    wgmma_word(x)               a copy that is made no earlier than here, for a `wgmma` to read
    fence_async                 [wgmma] orders this thread's accesses to shared memory before `wgmma` and TMA
    mbarrier_init(place)        [async_copy] attr: the arrivals that end a phase
    mbarrier_arrive(place)      the subgroup arrives, once
    mbarrier_wait(place, parity)        waits for the latest phase of this parity to end
    cp_async(place, count, view, *index)        starts copying 16 aligned bytes: up to `count` elements, then zeros
    mbarrier_track(place)       the thread arrives when its copies so far have ended
    mbarrier_expect(place)      [tma] the subgroup arrives, once, and the phase also waits for attr bytes
    tma_load(place, mbarrier's place, view, *index)      the subgroup starts copying a box, with zeros outside the
                                view. attr: the tensor map's number, the swizzle's bytes, and the box's shape
    streams_started             [dependent_launch] a hint that the `tma_load`s before it stream tensors such as weights:
                                those are read once, and the previous launch is unlikely to write them
    let_next_start              [dependent_launch] a hint that the next launch may take its place on the device now

A swizzle of w bytes has rows of w bytes, and XORs the number of each 16-byte chunk with bits 7 and up of its address.

    amx_dot(out, *index, a, *index, b, *index)      [amx] in a group of one thread, once `Engine._enable` allows it.
                                Three views, each with the index of a first word. Fills 16 x 16 int32: element (i, j) is
                                the `dot4` of the 8 words of row i of a, whose rows are attr words apart, with column j
                                of the 8 x 16 words of b. The bytes of a are uint8. The interpreter does not run it
    resident                    [resident] attr: how many groups should fit a multiprocessor's registers at once
    python                      [python] attr: a block kernel, which the interpreter runs as Python

`ext.compiler.passes` describes the smaller set that is left after lowering.
"""

LEAVES = frozenset({"const", "scalar", "buffer", "shared", "local", "view"})
MEMORIES = frozenset({"buffer", "shared", "local"})
IDENTITIES = frozenset({"thread_id", "group_id", "local_index", "subgroup_id", "hardware_group"})

# Functions that `ext.compiler.maths` expands for a target that lacks them.
MATHS_UNARY = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "rsqrt", "erf"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
)
MATHS_BINARY = frozenset({"atan2", "pow", "fmod", "hypot"})
ROUNDINGS = frozenset({"floor", "ceil", "trunc", "round"})  # round: ties go to even
COMPARISONS = frozenset({"eq", "ne", "lt", "le"})

_FLOAT = frozenset({"float"})
_INTEGER = frozenset({"int", "uint"})
_NUMBER = _FLOAT | _INTEGER
_BITS = _INTEGER | {"bool"}

# Opcode -> (operand count, dtype categories), for operations whose operands all have one type.
ARITHMETIC: dict[str, tuple[int, frozenset[str]]] = {
    **dict.fromkeys(MATHS_UNARY | ROUNDINGS | {"sqrt"}, (1, _FLOAT)),
    **dict.fromkeys(MATHS_BINARY | {"div", "copysign"}, (2, _FLOAT)),
    **dict.fromkeys(("add", "sub", "mul", "floordiv", "mod", "pow", "min", "max", "lt", "le"), (2, _NUMBER)),
    **dict.fromkeys(("neg", "abs"), (1, _NUMBER)),
    **dict.fromkeys(("and", "or", "xor"), (2, _BITS)),
    **dict.fromkeys(("shl", "shr"), (2, _INTEGER)),
    **dict.fromkeys(("udiv", "urem"), (2, frozenset({"uint"}))),
    **dict.fromkeys(("popcount", "clz"), (1, _INTEGER)),
    **dict.fromkeys(("eq", "ne"), (2, _NUMBER | _BITS)),
    "not": (1, _BITS),
    "fma": (3, _FLOAT),
}
LANEWISE = frozenset(ARITHMETIC) | {"select", "cast", "bitcast", "from_half", "to_half", "to_bfloat", "from_e4m3"}

ATOMICS = frozenset({"add", "min", "max", "and", "or", "xor", "exchange", "compare_exchange"})
REDUCTIONS = frozenset({"add", "min", "max", "and", "or"})
_ACTIONS = frozenset({"fragments_add", "fragments_wait", "ring_fill", "ring_wait", "ring_multiply"})
# The family in `Properties.intrinsics` that each of the small intrinsics needs.
FAMILIES = {
    **{op: op for op in ("mma", "ldmatrix", "mma_load", "resident", "python")},
    **dict.fromkeys(("wgmma", "wgmma_fence", "wgmma_commit", "wgmma_wait", "wgmma_word", "fence_async"), "wgmma"),
    **dict.fromkeys(("mbarrier_init", "mbarrier_arrive", "mbarrier_wait", "mbarrier_track", "cp_async"), "async_copy"),
    **dict.fromkeys(("mbarrier_expect", "tma_load"), "tma"),
    **dict.fromkeys(("streams_started", "let_next_start"), "dependent_launch"),
    "amx_dot": "amx",
}
INTRINSICS = _ACTIONS | {"pair", "pair_fma", "pair_bytes", "pair_add", "fragments", "fragments_get", "ring", *FAMILIES}
FRAGMENT_LOADS = frozenset({"ldmatrix", "mma_load"})
SUBGROUP = _ACTIONS | FRAGMENT_LOADS | {"shuffle", "subgroup_reduce", "matrix_add", "matrix_store", "mma", "wgmma"}

BYTE_KINDS = ("int8", *(f"uint{bits}" for bits in range(1, 9)))

# The result depends on the operands alone, so equal instructions may be merged.
PURE = LANEWISE | IDENTITIES | {"splat", "pack", "extract", "reduce", "pick", "lookup", "dot4", "inside"}
# Must run even when nothing uses the result.
EFFECTS = _ACTIONS | frozenset(
    {"store", "write", "write_words", "atomic", "prefetch", "matrix_add", "matrix_store"}
    | {"barrier", "break", "loop", "report", *FAMILIES.keys() - FRAGMENT_LOADS}
)

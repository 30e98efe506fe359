"""The algorithms of tests/blocks/kernels.py in Triton, for contiguous tensors. Each launcher takes a configuration."""

import triton
import triton.language as tl

MATMULS = [(128, 256, 64, 8, 3), (128, 128, 64, 8, 3), (128, 128, 64, 4, 4), (64, 128, 64, 4, 4)]
ATTENTIONS = [(128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 3), (128, 64, 4, 3)]
ROWS = [4, 8, 16]
CHUNKS = [(64, 4, 3), (64, 8, 3), (128, 8, 2), (32, 4, 3)]
LOSSES = [(128, 128, 64, 8, 3), (128, 256, 64, 8, 3), (64, 128, 64, 4, 4), (64, 256, 64, 4, 3)]


@triton.jit
def _corner(rows, columns, M: tl.constexpr, N: tl.constexpr):
    """Eight rows of tiles advance together."""
    per_band = 8 * tl.cdiv(columns, N)
    first, rest = tl.program_id(0) // per_band * 8, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(rows, M) - first, 8)
    return (first + rest % height) * M + tl.arange(0, M), rest // height * N + tl.arange(0, N)


@triton.jit
def _rows(x, i, count, k, depth):
    return tl.load(x + i[:, None] * depth + k, mask=(i[:, None] < count) & (k < depth), other=0)


@triton.jit
def _matmul(a, b, bias, out, rows, columns, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    i, j = _corner(rows, columns, M, N)
    acc = tl.zeros((M, N), tl.float32)
    for first in range(0, depth, K):
        k = first + tl.arange(0, K)
        acc = tl.dot(_rows(a, i, rows, k, depth), _rows(b, j, columns, k, depth).T, acc)
    acc = tl.maximum(acc + tl.load(bias + j, mask=j < columns), 0)
    tl.store(out + i[:, None] * columns + j, acc, mask=(i[:, None] < rows) & (j < columns))


def matmul(config, a, b, bias, out):
    m, n, k, warps, stages = config
    grid = (triton.cdiv(out.shape[0], m) * triton.cdiv(out.shape[1], n),)
    _matmul[grid](a, b, bias, out, *out.shape, a.shape[1], m, n, k, num_warps=warps, num_stages=stages)


@triton.jit
def _attention(q, k, v, out, scale, length, heads, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    base = (tl.program_id(2) * length * heads + tl.program_id(1)) * D + tl.arange(0, D)
    i = tl.program_id(0) * M + tl.arange(0, M)
    query = tl.load(q + i[:, None] * heads * D + base, mask=i[:, None] < length, other=0)
    top, total, acc = tl.full((M,), float("-inf"), tl.float32), tl.zeros((M,), tl.float32), tl.zeros((M, D), tl.float32)
    for first in range(0, tl.minimum((tl.program_id(0) + 1) * M, length), N):
        j = first + tl.arange(0, N)
        places, inside = j[:, None] * heads * D + base, j[:, None] < length
        s = tl.where(i[:, None] >= j, tl.dot(query, tl.load(k + places, mask=inside, other=0).T) * scale, float("-inf"))
        new = tl.maximum(top, tl.max(s, 1))
        p, fade = tl.exp(s - new[:, None]), tl.exp(top - new)
        acc = tl.dot(p.to(query.dtype), tl.load(v + places, mask=inside, other=0), acc * fade[:, None])
        top, total = new, total * fade + tl.sum(p, 1)
    tl.store(out + i[:, None] * heads * D + base, acc / total[:, None], mask=i[:, None] < length)


def attention(config, q, k, v, out, scale):
    (m, n, warps, stages), (batch, length, heads, d) = config, q.shape
    grid = (triton.cdiv(length, m), heads, batch)
    _attention[grid](q, k, v, out, scale, length, heads, d, m, n, num_warps=warps, num_stages=stages)


@triton.jit
def _softmax(x, out, length, N: tl.constexpr):
    j = tl.arange(0, N)
    row = tl.load(x + tl.program_id(0) * length + j, mask=j < length, other=float("-inf")).to(tl.float32)
    e = tl.exp(row - tl.max(row))
    tl.store(out + tl.program_id(0) * length + j, e / tl.sum(e), mask=j < length)


def softmax(warps, x, out):
    _softmax[x.shape[:1]](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps=warps)


@triton.jit
def _layer_norm(x, weight, bias, out, length, N: tl.constexpr):
    j = tl.arange(0, N)
    row = tl.load(x + tl.program_id(0) * length + j, mask=j < length, other=0).to(tl.float32)
    centred = tl.where(j < length, row - tl.sum(row) / length, 0)
    scaled = centred * tl.rsqrt(tl.sum(centred * centred) / length + 1e-5)
    result = scaled * tl.load(weight + j, mask=j < length) + tl.load(bias + j, mask=j < length)
    tl.store(out + tl.program_id(0) * length + j, result, mask=j < length)


def layer_norm(warps, x, weight, bias, out):
    _layer_norm[x.shape[:1]](x, weight, bias, out, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps=warps)


@triton.jit
def _linear_attention(q, k, v, out, length, heads, D: tl.constexpr, C: tl.constexpr):
    base = (tl.program_id(1) * length * heads + tl.program_id(0)) * D + tl.arange(0, D)
    state = tl.zeros((D, D), tl.float32)
    for first in range(0, length, C):
        i = first + tl.arange(0, C)
        places, inside = i[:, None] * heads * D + base, i[:, None] < length
        query = tl.load(q + places, mask=inside, other=0)
        keys, values = tl.load(k + places, mask=inside, other=0), tl.load(v + places, mask=inside, other=0)
        s = tl.where(i[:, None] >= i, tl.dot(query, keys.T), 0)
        tl.store(out + places, tl.dot(s.to(query.dtype), values, tl.dot(query, state.to(query.dtype))), mask=inside)
        state = tl.dot(keys.T, values, state)


def linear_attention(config, q, k, v, out):
    (c, warps, stages), (batch, length, heads, d) = config, q.shape
    _linear_attention[heads, batch](q, k, v, out, length, heads, d, c, num_warps=warps, num_stages=stages)


@triton.jit
def _loss(x, w, labels, loss, rows, classes, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    i = tl.program_id(0) * M + tl.arange(0, M)
    wanted, top = tl.load(labels + i, mask=i < rows), tl.full((M,), float("-inf"), tl.float32)
    total, picked = tl.zeros((M,), tl.float32), tl.zeros((M,), tl.float32)
    for start in range(0, classes, N):
        j, logits = start + tl.arange(0, N), tl.zeros((M, N), tl.float32)
        for first in range(0, depth, K):
            k = first + tl.arange(0, K)
            logits = tl.dot(_rows(x, i, rows, k, depth), _rows(w, j, classes, k, depth).T, logits)
        logits = tl.where(j < classes, logits, float("-inf"))
        new = tl.maximum(top, tl.max(logits, 1))
        top, total = new, total * tl.exp(top - new) + tl.sum(tl.exp(logits - new[:, None]), 1)
        picked += tl.sum(tl.where(wanted[:, None] == j, logits, 0), 1)
    tl.store(loss + i, top + tl.log(total) - picked, mask=i < rows)


def linear_cross_entropy(config, x, w, labels, loss):
    m, n, k, warps, stages = config
    grid = (triton.cdiv(x.shape[0], m),)
    _loss[grid](x, w, labels, loss, x.shape[0], *w.shape, m, n, k, num_warps=warps, num_stages=stages)


@triton.jit
def _distances(x, y, out, rows, columns, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    i, j = _corner(rows, columns, M, N)
    dots, xx, yy = tl.zeros((M, N), tl.float32), tl.zeros((M,), tl.float32), tl.zeros((N,), tl.float32)
    for first in range(0, depth, K):
        k = first + tl.arange(0, K)
        left, right = _rows(x, i, rows, k, depth), _rows(y, j, columns, k, depth)
        dots = tl.dot(left, right.T, dots)
        left, right = left.to(tl.float32), right.to(tl.float32)
        xx, yy = xx + tl.sum(left * left, 1), yy + tl.sum(right * right, 1)
    result = tl.sqrt(tl.maximum(xx[:, None] + yy - 2 * dots, 0))
    tl.store(out + i[:, None] * columns + j, result, mask=(i[:, None] < rows) & (j < columns))


def distances(config, x, y, out):
    m, n, k, warps, stages = config
    grid = (triton.cdiv(out.shape[0], m) * triton.cdiv(out.shape[1], n),)
    _distances[grid](x, y, out, *out.shape, x.shape[1], m, n, k, num_warps=warps, num_stages=stages)


CONFIGURATIONS = {
    matmul: MATMULS,
    attention: ATTENTIONS,
    softmax: ROWS,
    layer_norm: ROWS,
    linear_attention: CHUNKS,
    linear_cross_entropy: LOSSES,
    distances: MATMULS,
}

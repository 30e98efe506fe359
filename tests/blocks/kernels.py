"""Block kernels as a user would write them, for the tests and the benchmarks."""

import math

from ext import lang as kl


@kl.block
def matmul(a: kl.In, b: kl.In, bias: kl.In, out: kl.Out):
    for m, n in kl.grid(kl.tiles(a.shape[0]), kl.tiles(b.shape[0])):
        acc = kl.zeros((m, n))
        for k in kl.tiles(a.shape[1]):
            acc += a[m, k] @ b[n, k].astype(a.dtype).T
        out[m, n] = kl.maximum(acc + bias[n], 0)


@kl.block
def attention(q: kl.In, k: kl.In, v: kl.In, out: kl.Out, scale: float):
    batch, length, heads, d = q.shape
    for b, h, m in kl.grid(range(batch), range(heads), kl.tiles(length)):
        query = q[b, m, h, :]
        top, total, acc = kl.full((m,), -math.inf), kl.zeros((m,)), kl.zeros((m, d))
        for n in kl.tiles(m.stop):
            s = kl.where(m.index[:, None] >= n.index, query @ k[b, n, h, :].T * scale, -math.inf)
            new = kl.maximum(top, s.max(axis=1))
            p, fade = kl.exp(s - new[:, None]), kl.exp(top - new)
            acc = acc * fade[:, None] + p.astype(v.dtype) @ v[b, n, h, :]
            top, total = new, total * fade + p.sum(axis=1)
        out[b, m, h, :] = acc / total[:, None]


@kl.block
def softmax(x: kl.In, out: kl.Out):
    for m in kl.grid(kl.tiles(x.shape[0])):
        rows = x[m, :]
        e = kl.exp(rows - rows.max(axis=1)[:, None])
        out[m, :] = e / e.sum(axis=1)[:, None]


@kl.block
def layer_norm(x: kl.In, weight: kl.In, bias: kl.In, out: kl.Out):
    for m in kl.grid(kl.tiles(x.shape[0])):
        rows = x[m, :]
        centred = rows - rows.mean(axis=1)[:, None]
        out[m, :] = centred * kl.rsqrt((centred * centred).mean(axis=1) + 1e-5)[:, None] * weight[:] + bias[:]


@kl.block
def linear_attention(q: kl.In, k: kl.In, v: kl.In, out: kl.Out):
    batch, length, heads, d = q.shape
    for b, h in kl.grid(range(batch), range(heads)):
        state = kl.zeros((d, v.shape[3]))
        for c in kl.tiles(length):
            query, keys, values = q[b, c, h, :], k[b, c, h, :], v[b, c, h, :]
            s = kl.where(c.index[:, None] >= c.index, query @ keys.T, 0)
            out[b, c, h, :] = query @ state.astype(q.dtype) + s.astype(v.dtype) @ values
            state += keys.T @ values


@kl.block
def linear_cross_entropy(x: kl.In, w: kl.In, labels: kl.In, loss: kl.Out):
    for m in kl.grid(kl.tiles(x.shape[0])):
        wanted, top, total, picked = labels[m], kl.full((m,), -math.inf), kl.zeros((m,)), kl.zeros((m,))
        for n in kl.tiles(w.shape[0]):
            logits = kl.zeros((m, n))
            for k in kl.tiles(x.shape[1]):
                logits += x[m, k] @ w[n, k].T
            new = kl.maximum(top, logits.max(axis=1))
            top, total = new, total * kl.exp(top - new) + kl.exp(logits - new[:, None]).sum(axis=1)
            picked += kl.where(wanted[:, None] == n.index, logits, 0).sum(axis=1)
        loss[m] = top + kl.log(total) - picked


@kl.block
def distances(x: kl.In, y: kl.In, out: kl.Out):
    for m, n in kl.grid(kl.tiles(x.shape[0]), kl.tiles(y.shape[0])):
        dots, xx, yy = kl.zeros((m, n)), kl.zeros((m,)), kl.zeros((n,))
        for k in kl.tiles(x.shape[1]):
            left, right = x[m, k], y[n, k]
            dots += left @ right.T
            xx, yy = xx + (left * left).sum(axis=1), yy + (right * right).sum(axis=1)
        out[m, n] = kl.sqrt(kl.maximum(xx[:, None] + yy - 2 * dots, 0))


@kl.block
def gated_mlp(x: kl.In, gate: kl.In, up: kl.In, out: kl.Out):
    for m, n in kl.grid(kl.tiles(x.shape[0]), kl.tiles(gate.shape[0])):
        g, u = kl.zeros((m, n)), kl.zeros((m, n))
        for k in kl.tiles(x.shape[1]):
            rows = x[m, k]
            g += rows @ gate[n, k].T
            u += rows @ up[n, k].T
        out[m, n] = g / (1 + kl.exp(-g)) * u

"""Loops over rows cost in proportion to their data: ten times the rows allocate about ten times the bytes."""

import pytest

import ext
from ext.dispatch import watching


class Allocations(watching.Watcher):
    nbytes = 0

    def allocated(self, tensor):
        self.nbytes += tensor.size * tensor.dtype.itemsize


def written(x, key=lambda i: i):
    out = ext.zeros_like(x)
    for i in range(len(x)):
        out[key(i)] = x[key(i)] * 2
    return ext.sum(out)


def added_to_columns(x):
    out = ext.zeros(x.T.shape)
    for i in range(len(x)):
        out[:, i] += x.T[:, i]
    return ext.sum(out)


def recurrent(x):
    states = x * 1
    for i in range(1, len(x)):
        states[i] = states[i - 1] * states[i]
    return ext.sum(states)


def rewritten_under_views(x):
    y = x * 1
    for i, row in enumerate(ext.unstack(y)):
        y[i] = row * row
    return ext.sum(y)


LOOPS = {
    "written": written,
    "written_at_tensors": lambda x: written(x, lambda i: [i, i // 2]),
    "added_to_columns": added_to_columns,
    "recurrent": recurrent,
    "rewritten_under_views": rewritten_under_views,
    "read": lambda x: sum(ext.sum(x[i]) for i in range(len(x))),
    "read_flat": lambda x: sum(ext.reshape(x, -1)[i] for i in range(len(x))),
    "unstacked": lambda x: ext.sum(sum(ext.unstack(x))),
    "embedded": lambda x: sum(ext.sum(ext.nn.embedding(ext.asarray([i]), x)) for i in range(len(x))),
    "second_order": lambda x: ext.sum(ext.grad(recurrent)(x) * x),
}


@pytest.mark.parametrize(
    ("name", "strategy"), [*((name, "none") for name in LOOPS), ("written_at_tensors", "balanced")]
)
def test_a_loop_over_rows_allocates_in_proportion_to_them(name, strategy):
    def allocated(rows):
        x, counter = ext.ones((rows, 256)), Allocations()
        with watching.also(counter):
            ext.grad(LOOPS[name], checkpointing=strategy)(x)
        return counter.nbytes

    assert allocated(80) < 12 * allocated(8)


def test_an_inner_gradient_does_not_walk_the_outer_history(monkeypatch):
    from ext.autodiff import transforms

    walked, ancestry = [], transforms.ancestry
    monkeypatch.setattr(transforms, "ancestry", lambda *args: walked.append(len(found := ancestry(*args))) or found)
    x = w = ext.asarray(1.0, dtype=ext.float64).track()
    for _ in range(20):
        x = x - 0.05 * ext.grad(lambda v: v * v)(x)
    assert walked[-1] == walked[0]
    assert ext.gradients(x)[w].item() == pytest.approx(0.9**20)

"""An eager call through `to_torch` beside the same kernel behind `custom_op`: `python tests/benchmarks/interop.py`."""

from functools import partial

import torch
from harness import main, medians, report

import ext
from ext import FloatTensor
from ext import lang as kl


@kl.kernel
def add_kernel(a: kl.In, b: kl.In, out: kl.Out):
    out[kl.global_id()] = a[kl.global_id()] + b[kl.global_id()]


@ext.extension(autodiff=True)
class Sum:
    @staticmethod
    def add(a: FloatTensor, b: FloatTensor) -> FloatTensor: ...


@ext.implements(Sum.add, ext.KERNELS)
def _(a, b):
    out = ext.empty_like(a)
    add_kernel.launch(a, b, out, threads=a.size)
    return out


@ext.backward(Sum.add)
def _(grad):
    return {"a": grad, "b": grad}


@torch.library.custom_op("bench::add", mutates_args=())
def behind_custom_op(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(a)
    add_kernel.launch(*(ext.from_dlpack(each.detach()) for each in (a, b, out)), threads=a.numel())
    return out


behind_custom_op.register_autograd(lambda context, grad: (grad, grad))


def compare(place, sync):
    for tracked in (False, True):
        a, b = (torch.randn(8, device=place, requires_grad=tracked) for _ in range(2))
        contenders = [partial(function, a, b) for function in (ext.interop.to_torch(Sum.add), behind_custom_op)]
        for contender in contenders:
            torch.testing.assert_close(contender(), a + b)
        ours, theirs = medians(*contenders, calls=500, repeats=21, sync=sync)
        report(f"{place}: `to_torch` on 8 floats" + ", tracked" * tracked, ours, "`custom_op`", theirs, 1)


def cpu():
    compare("cpu", lambda: None)


def cuda():
    compare("cuda", torch.cuda.synchronize)


if __name__ == "__main__":
    main([cpu, *[cuda] * torch.cuda.is_available()])

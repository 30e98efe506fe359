"""Random kernels give what the interpreter gives."""

from __future__ import annotations

import ext
from ext import Device
from ext import lang as kl
from ext.testing.capabilities import INTERPRETER
from ext.testing.conformance.common import INTEGERS, blank, put, same, sample
from ext.testing.random_kernels import COLUMNS, RESULTS, ROWS, random_kernel
from ext.testing.suite import Skip, case_over


@case_over([(dtype, seed) for seed, dtype in enumerate((*INTEGERS, ext.int32, ext.int32) * 2)])
def a_random_kernel_matches_the_interpreter(device: Device, dtype: ext.DType, seed: int) -> None:
    if device.backend == "ndarray":
        raise Skip(INTERPRETER)
    text = random_kernel(seed, dtype.name)
    kernel = kl.kernel(text)
    for n in (1, 3):
        a, b = sample((ROWS, COLUMNS), dtype, n), sample((COLUMNS, ROWS), dtype, n + 1)
        outs = [blank(each, (ROWS, COLUMNS, RESULTS), dtype) for each in (device, ext.device("ndarray"))]
        for out in outs:
            kernel.launch(
                put(out.device, a % 11 if n == 1 else a),
                put(out.device, b).mT,
                out,
                n,
                threads=(ROWS, COLUMNS),
            )
        same(outs[0], outs[1], f"with n={n}, the result of\n{text}")

"""Our own compile time a line, for short and long kernels of several forms: `python tests/benchmarks/passes.py`."""

import time

import ext
from ext import lang as kl
from ext.backend.plugins import registry
from ext.lang import aot
from ext.lang.launching import Grid

SHORT, LONG = 1250, 5000
# The lines that are repeated, with their number for {k}.
FORMS = {
    "arithmetic": ["t = t * 0.5 + x[i + {k}]"],
    "new names": ["t{k} = t + {k}", "if t{k} > 0: t = x[i] - t{k}"],
    "branches": ["if t > {k}:", "    t -= x[i]", "else:", "    out[i + {k}] = t"],
    "loops": ["for j in range(n):", "    t += x[j] * {k}"],
    "early returns": ["if t == {k}: return", "t += x[i]"],
    "barriers": ["s[kl.local_id()] = t", "kl.barrier()", "t += s[{k} % 8]", "kl.barrier()"],
}


def seconds(form, lines, compiler):
    body = [line.format(k=k) for k in range(lines // len(form)) for line in form]
    head = ["def long(x: kl.In, out: kl.Out, n: int):", "i, t, s = kl.global_id(), x[0], kl.shared(8, ext.float32)"]
    x, y = (ext.empty(8, device="meta") for _ in range(2))
    start = time.process_time()
    kernel = kl.kernel("\n    ".join([*head, *body, "out[i] = t"]))
    compiler.source(aot.specialised(kernel, (x, y, 3), Grid((1,), (8,)), compiler.properties))
    return (time.process_time() - start) / lines


if __name__ == "__main__":
    print(f"| target | form | us a line at {SHORT} lines | at {LONG} | growth |\n|---|---|---|---|---|")
    for backend in ("cuda", "cpu", "vulkan"):
        target = next(iter(registry.backend(backend).targets().values()))()
        for name, form in FORMS.items():
            short, long = (seconds(form, lines, target) * 1e6 for lines in (SHORT, LONG))
            print(f"| {backend} | {name} | {short:.0f} | {long:.0f} | {long / short:.2f}x |", flush=True)

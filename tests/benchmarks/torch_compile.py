"""Six models through `backend="ext"`: on cuda against Inductor, and on other devices against eager PyTorch's CPU.

python tests/benchmarks/torch_compile.py [--device cuda] [--train] [--tiny] [MODEL ...]
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch
from harness import duration, medians, report

sys.path.append(str(Path(__file__).parents[1] / "aten"))
import models


def compare(name, given):
    """The peer's time over ours."""
    on_gpu = given.device == "cuda"
    place, sync = ("cuda", torch.cuda.synchronize) if on_gpu else ("cpu", lambda: None)
    model, inputs = models.build(name, given.tiny, *((8, 512) if on_gpu else (1, 128)))
    model, inputs = model.to(place), {k: v.to(place) if torch.is_tensor(v) else v for k, v in inputs.items()}

    def step(forward):
        def call():
            model.zero_grad()
            with torch.set_grad_enabled(given.train):
                result = forward(**inputs)
                if given.train:
                    result[0].mean().backward()
            return result.get("logits", result[0]).detach()

        return call

    torch._dynamo.reset()
    ours = step(torch.compile(model, backend="ext", options={"device": given.device, "fallback": False}))
    theirs, start = step(torch.compile(model) if on_gpu else model), time.perf_counter()
    ours()
    work = f"{name}, {'training' if given.train else 'inference'} (first call {duration(time.perf_counter() - start)})"
    torch.testing.assert_close(ours(), theirs(), atol=2e-3, rtol=2e-3)
    own, peer = medians(ours, theirs, repeats=5, sync=sync)
    report(work, own, "Inductor" if on_gpu else "eager", peer, {"cuda": 0.9, "cpu": 1.1}.get(given.device))
    return peer / own


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=models.NAMES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--train", action="store_true", help="time the backward pass too")
    parser.add_argument("--tiny", action="store_true", help="use the tests' sizes")
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    print("| work | ext | peer | speed-up | target |\n|---|---|---|---|---|")
    print(f"geometric mean: {statistics.geometric_mean([compare(name, options) for name in options.models]):.2f}x")

"""Draws the manual's charts from the tables in docs/performance.md. Drawing needs matplotlib."""

import re
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

DOCS = Path(__file__).parents[2] / "docs"
WIN, LOSS = "#4477aa", "#cc6677"

#: Each line of the summary: its work and its peer, then its section, a pattern for its rows and one for its columns.
SUMMARY = [
    ("cuda: block kernels", "Triton", "Block kernels", "all", "speed-up"),
    ("cuda: derived backward kernels", "eager PyTorch", "Derived kernels", "eager", "geometric"),
    ("cuda: everyday ops", "eager PyTorch", "cuda, against", "all", "speed-up"),
    ("cuda: attention", "SDPA flash", "Attention on a GPU", "", "against flash"),
    ("cuda: attention", "cuDNN", "Attention on a GPU", "", "against cuDNN"),
    ("cuda: paged decode", "SDPA, unpaged", "Decoding kernels", "paged", "geometric"),
    ("cuda: bfloat16 matmul", "cuBLAS", "Matmul and", "cuda: bfloat16", "geometric"),
    ("cuda: fp8 matmul", "torch._scaled_mm", "Matmul and", "cuda: fp8", "geometric"),
    ("cuda: int4 matmul", "bfloat16 cuBLAS", "Matmul and", "cuda: int4", "geometric"),
    ("cuda: int4 and nvfp4 GEMV", "copy bandwidth", "Decoding kernels", "int4", "geometric"),
    ("cuda: mixture of experts", "torch._grouped_mm", "Matmul and", "cuda: routed", "geometric"),
    ("cuda: convolution", "cuDNN", "Matmul and", "cuda: conv2d", "geometric"),
    ("cuda: linalg, one matrix", "PyTorch", "Linear algebra", r"cuda: \d+x", "(?!work|peer)"),
    ("cuda: fused formulas", "torch.compile", "Formulas", "cuda", "geometric"),
    ("cuda: PyTorch models", "torch.compile", "PyTorch models", "(?!geometric)", "speed-up"),
    ("vulkan: everyday ops", "our cuda", "vulkan, wgpu", "vulkan", "speed-up"),
    ("vulkan: matmul", "cuBLAS", "Matmul and", "vulkan", "geometric"),
    ("wgpu: everyday ops", "our cuda", "vulkan, wgpu", "wgpu", "speed-up"),
    ("wgpu: matmul", "cuBLAS", "Matmul and", "wgpu", "geometric"),
    ("opencl: everyday ops", "our cuda", "vulkan, wgpu", "opencl", "speed-up"),
    ("cpu: everyday ops", "PyTorch or NumPy", "cpu, against", "all", "speed-up"),
    ("cpu: attention", "SDPA", "Attention on a CPU", "", "speed-up"),
    ("cpu: float32 matmul", "NumPy's BLAS", "Matmul and", "cpu: float32", "geometric"),
    ("cpu: int4 and int8 matmul", "float32 BLAS", "Matmul and", "cpu: int4", "geometric"),
    ("cpu: convolution", "PyTorch", "Matmul and", "cpu: conv2d", "geometric"),
    ("cpu: FFT", "scipy.fft", "FFT", "i?r?fft", "geometric"),
    ("cpu: fused formulas", "torch.compile", "Formulas", "cpu", "geometric"),
    ("cpu: PyTorch models", "eager PyTorch", "PyTorch models", "(?!geometric)", "cpu, EPYC"),
    ("cpu: LLM decode", "llama.cpp", "Language models", "Q", "decode speed-up"),
]


class Bar(NamedTuple):
    work: str
    peer: str
    speed_up: float
    worst: float


def table_rows(title):
    """The rows of every table under the heading that starts with `title`, each keyed by its table's columns."""
    sections = re.split(r"\n#+ ", re.sub(r"[`*]", "", (DOCS / "performance.md").read_text()))
    section = next(each for each in sections if each.startswith(title))
    for table in re.findall(r"(?:^\|.*\n)+", section + "\n", re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        yield from (dict(zip(header, row)) for row in rows)


def cells(rows, column):
    """The speed-up that opens each cell of the matching columns."""
    found = (re.match(r"([\d.]+)x", cell) for row in rows for name, cell in row.items() if re.match(column, name))
    return [float(match[1]) for match in found if match]


def summarise(work, peer, title, label, column):
    rows = [row for row in table_rows(title) if re.match(label, next(iter(row.values())))]
    ratios = cells(rows, column)
    return Bar(work, peer, geometric_mean(ratios), min(ratios + cells(rows, "worst row")))


def each_row(title):
    """A bar for each row that names its peer."""
    rows = [row for row in table_rows(title) if "peer" in row]
    return [Bar(row["work"], row["peer"].rsplit(" ", 2)[0], *cells([row], "speed-up") * 2) for row in rows]


def charts():
    attention = [
        Bar(row["shape"], peer, *cells([row], f"against {peer}") * 2)
        for row in table_rows("Attention on a GPU")
        for peer in ("flash", "cuDNN")
    ]
    return {
        "summary": [summarise(*line) for line in SUMMARY],
        "triton": each_row("Block kernels"),
        "matmul": each_row("Dense rows"),
        "quantized": each_row("Quantized rows"),
        "attention": [bar._replace(work=f"cuda: {bar.work}") for bar in attention] + each_row("Attention on a CPU"),
    }


def describe(bars):
    """A chart's figures as text. The picture carries it, for screen readers and so that a test can find a stale one."""
    return "; ".join(f"{work}, {ratio:.2f}x {peer}, worst {worst:.2f}x" for work, peer, ratio, worst in bars)


def draw(name, bars):
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ext", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(8, 0.6 + 0.17 * len(bars)), layout="constrained")
    works, peers, ratios, worsts = zip(*bars)
    lines = range(len(bars))
    axes.barh(lines, [each - 1 for each in ratios], left=1, color=[WIN if each >= 1 else LOSS for each in ratios])
    axes.axvline(1, color="grey", linewidth=0.6)
    axes.set(xscale="log", xlim=(min(*worsts, 0.5) / 1.2, max(*ratios, 2) * 1.1), ylim=(len(bars) - 0.4, -0.6))
    axes.set_xlabel("speed-up: the peer's time over ours")
    if worsts != ratios:
        axes.plot(worsts, lines, "k|", label="worst shape")
        figure.legend(frameon=False, loc="outside lower right", handletextpad=0, borderpad=0)
        axes.set_xlabel("speed-up: the peer's time over ours (geometric mean)")
    ticks = [each for each in (0.05, 0.1, 0.25, 0.5, 1, 2, 4) if axes.get_xlim()[0] <= each <= axes.get_xlim()[1]]
    axes.set_xticks(ticks, [f"{each}x" for each in ticks])
    axes.set_yticks(lines, works)
    right = axes.secondary_yaxis("right")
    right.set_yticks(lines, [f"{ratio:.2f}x {peer}" for ratio, peer in zip(ratios, peers)])
    for side in (axes, right):
        side.minorticks_off()
        side.tick_params(axis="y", length=0)
        side.spines[["top", "left", "right"]].set_visible(False)
    axes.grid(axis="y", color="#eeeeee")
    axes.set_axisbelow(True)
    figure.savefig(DOCS / f"{name}.svg", metadata={"Date": None, "Creator": None, "Description": describe(bars)})


if __name__ == "__main__":
    for name, bars in charts().items():
        draw(name, bars)

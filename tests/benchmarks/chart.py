"""Draws the manual's charts from the tables in docs/performance.md. It needs matplotlib."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[2] / "docs"
ROW = re.compile(r"^\| (.+?) \| [\d.]+ [um]s \| (.+?) [\d.]+ [um]s \| ([\d.]+)x \|", re.MULTILINE)
#: Each chart's heading there.
CHARTS = {"speed": "Traced execution", "matmul": "Dense rows", "quantized": "Quantized rows", "attention": "Attention"}
CHARTS |= {"triton": "Block kernels"}


def draw(name, rows):
    figure, axes = pyplot.subplots(figsize=(8, 0.9 + 0.3 * len(rows)), layout="constrained")
    ratios = [float(ratio) for *_, ratio in rows]
    low, high = min(*ratios, 1) / 2, max(ratios) * (max(ratios) / min(ratios) + 2) ** 0.8
    for (work, peer, _), ratio in zip(rows[::-1], ratios[::-1]):
        axes.barh(work, ratio - low, left=low, color="#4477aa" if ratio >= 1 else "#cc6677")
        axes.text(max(ratio, 1) * 1.04, work, f"{ratio:.2f}x {peer}", va="center")
    axes.axvline(1, color="grey", linewidth=0.6)
    axes.set(xscale="log", xlim=(low, high), xlabel="the peer's time over ours")
    ticks = [each for each in (0.25, 0.5, 1, 2, 10) if low <= each <= high]
    axes.set_xticks(ticks, [f"{each}x" for each in ticks])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / f"{name}.svg", metadata={"Date": None, "Creator": None})


def main():
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ext", "font.size": 9})
    sections = re.split(r"\n#+ ", (DOCS / "performance.md").read_text().replace("`", ""))
    for name, title in CHARTS.items():
        draw(name, ROW.findall(next(each for each in sections if each.startswith(f"{title}\n"))))


if __name__ == "__main__":
    main()

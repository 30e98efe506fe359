"""Draws docs/speed.svg from the table under it in docs/performance.md. It needs matplotlib."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[2] / "docs"
ROW = re.compile(r"^\| (.+?) \| .+? \| (.+?) [\d.]+ [um]s \| ([\d.]+)x \| ([\d.]+)x ", re.MULTILINE)


def main():
    sections = (DOCS / "performance.md").read_text().replace("`", "").split("\n## ")
    section = next(each for each in sections if "(speed.svg)" in each)
    works, peers, found, targets = zip(*ROW.findall(section)[::-1])
    found, targets = ([float(each) for each in column] for column in (found, targets))
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ext", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(9, 4.4), layout="constrained")
    colours = ["#4477aa" if ours >= target else "#cc6677" for ours, target in zip(found, targets)]
    axes.barh(works, [ours - 0.1 for ours in found], left=0.1, color=colours)
    axes.scatter(targets, works, marker="|", s=220, color="black", label="target")
    for work, peer, ours, target in zip(works, peers, found, targets):
        axes.text(max(ours, target, 1) * 1.1, work, f"{ours:.2f}x {peer}", va="center")
    axes.axvline(1, color="grey", linewidth=0.6)
    axes.set(xscale="log", xlim=(0.1, 1000), xlabel="the peer's time over ours")
    axes.set_xticks([0.1, 1, 10], ["0.1x", "1x", "10x"])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

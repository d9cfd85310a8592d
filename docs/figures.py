"""Draw the manual's figures, and put what its code prints under each block.

python docs/figures.py [PAGE ...]

The pages' own code draws most of them. docs/gallery.py says where the others come from.
"""

import contextlib
import io
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from matplotlib import pyplot as plt

DOCS = Path(__file__).resolve().parent
BLOCK = re.compile(r"^(```python\n(.*?)^```\n)(\n```text\n.*?^```\n)?", re.S | re.M)


def draw_threshold() -> None:
    scores = [0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.55, 0.7, 0.9]
    figure, ax = plt.subplots(figsize=(8, 1.7), layout="constrained")
    ax.axvspan(0, 0.7, alpha=0.15)
    ax.scatter(scores, [0] * 9, color="black", zorder=3)
    ax.axvline(0.7, color="C3")
    for gap, (low, high) in enumerate(zip([0, *scores], [*scores, 1], strict=True), start=1):
        ax.text((low + high) / 2, 0, str(gap), ha="center", va="center", color="0.4")
    ax.text(0.35, 0.55, "a new score falls here 8 times in 10", ha="center", color="C0")
    ax.text(0.71, 0.55, "threshold", color="C3")
    ax.set(xlim=(0, 1), ylim=(-0.6, 1), yticks=[], xlabel="score")
    figure.savefig(DOCS / "images" / "threshold.png")


def draw_server() -> None:
    steps = {
        "/predict\nserves sets": (0, 1),
        "the log keeps\nthe raw outputs": (1, 1),
        "/labels\nadds the truths": (1, 0),
        "/recalibrate\nfits and swaps": (0, 0),
    }
    figure, ax = plt.subplots(figsize=(6, 3.4), layout="constrained")
    box = {"boxstyle": "round,pad=0.8", "facecolor": "#dbe9f6", "edgecolor": "C0"}
    boxes = [
        ax.text(*place, text, bbox=box, ha="center", va="center", size=13)
        for text, place in steps.items()
    ]
    for start, end in zip(boxes, [*boxes[1:], boxes[0]], strict=True):
        arrow = {
            "arrowstyle": "-|>",
            "patchA": start.get_bbox_patch(),
            "patchB": end.get_bbox_patch(),
        }
        ax.annotate("", end.get_position(), start.get_position(), arrowprops=arrow, zorder=4)
    ax.set(xlim=(-0.45, 1.45), ylim=(-0.35, 1.35))
    ax.set_axis_off()
    figure.savefig(DOCS / "images" / "gallery" / "server.png")


def run_page(page: Path) -> None:
    names = {"__name__": "page"}

    def with_printed(block: re.Match) -> str:
        with contextlib.redirect_stdout(printed := io.StringIO()):
            exec(block[2], names)
        return block[1] + (f"\n```text\n{printed.getvalue()}```\n" if block[3] else "")

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        text = BLOCK.sub(with_printed, page.read_text(encoding="utf-8"))
        for figure in Path().glob("*.png"):
            shutil.copy(figure, DOCS / "images")
        os.chdir(DOCS)
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    draw_threshold()
    draw_server()
    pages = [Path(name).resolve() for name in sys.argv[1:]]
    for page in pages or [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]:
        if "```text" in page.read_text(encoding="utf-8"):
            run_page(page)

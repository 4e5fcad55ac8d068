"""Draws the ratios in the tables of docs/performance.md, such as 1.06x, as docs/performance.svg."""

import math
import re
from collections.abc import Iterator
from html import escape
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
PANEL, LABELS, ROW, PER_DOUBLING = 470, 290, 14, 40
FASTER, SLOWER = "#2a6fb0", "#d9541e"

Bars = list[tuple[str, float]]


def ratios_in(section: str) -> Iterator[tuple[str, float]]:
    header: list[str] = []
    for line in section.splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")] if line[:1] == "|" else []
        header = header if cells and header else cells
        for title, cell in zip(header[1:], cells[1:], strict=True):
            ratios = re.findall(r"(\d+\.\d+)x", cell)
            passes = [", forward", ", backward"] if len(ratios) == 2 else [""] * len(ratios)
            for which, ratio in zip(passes, ratios, strict=True):
                yield f"{cells[0]}, {title}{which}", float(ratio)


def panel(title: str, bars: Bars, left: int, top: int) -> Iterator[str]:
    axis = left + LABELS
    yield f'<text x="{left + 8}" y="{top}" font-weight="bold">{escape(title)}</text>'
    for row, (label, ratio) in enumerate(sorted(bars, key=lambda bar: bar[1]), 1):
        y, length = top + row * ROW, PER_DOUBLING * math.log2(ratio)
        colour = SLOWER if ratio < 1 else FASTER
        yield (
            f'<text x="{axis - 14}" y="{y}" text-anchor="end">{escape(label)}</text>'
            f'<rect x="{axis + min(length, 0):.1f}" y="{y - 9}" width="{abs(length):.1f}"'
            f' height="10" fill="{colour}"/>'
            f'<text x="{axis + max(length, 0) + 4:.1f}" y="{y}" fill="{colour}">{ratio:.2f}</text>'
        )
    yield f'<path d="M{axis} {top + 3}v{len(bars) * ROW}" stroke="#444"/>'


def chart(page: str) -> str:
    """Two columns of panels, on one logarithmic scale. Each starts with its worst case."""
    shapes: list[str] = []
    tops = [24, 24]
    for section in page.split("\n## ")[1:]:
        if bars := list(ratios_in(section)):
            column = tops.index(min(tops))
            shapes += panel(section.partition("\n")[0], bars, column * PANEL, tops[column])
            tops[column] += (len(bars) + 2) * ROW
    size = f'width="{2 * PANEL}" height="{max(tops)}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    )
    return "\n".join([start, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(chart(PAGE.read_text()))

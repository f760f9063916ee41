"""Draws the results as one SVG. It paints its own background, light or dark as the viewer's is."""

from math import ceil, floor, log10
from xml.sax.saxutils import escape

from figures import Curve, Figure
from page import Results, number

_WIDTH = 760
_ROW = 26
_STYLE = """
svg { --paper: #fff; --ink: #1f2328; --grid: #d8dee4; --ours: #0b63ce; --theirs: #8c959f }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --grid: #30363d; --ours: #58a6ff; --theirs: #768390 }
}
text { font: 12px system-ui, sans-serif; fill: var(--ink) }
.title { font-size: 14px; font-weight: 600 }
.paper { fill: var(--paper) } .ours { fill: var(--ours) } .theirs { fill: var(--theirs) }
.grid { stroke: var(--grid) }
.median, .p99 { fill: none; stroke: var(--ours); stroke-width: 2 }
.p99 { stroke: var(--theirs); stroke-dasharray: 4 3 }
"""


def draw(results: Results) -> str:
    parts, top = [], 30
    if (lease := results.cases.get("lease")) is not None:
        parts += _bars(lease.figures, top)
        top += _ROW * len(lease.figures) + 55
    titles = {"agents": "By agents in the room", "rooms": "By rooms on the server"}
    for left, (name, title) in zip((20, _WIDTH // 2 + 10), titles.items(), strict=True):
        if name in results.cases and (curve := results.cases[name].curve) is not None:
            parts += _lines(curve, f"{title}, ms", left, top)
    size = f'width="{_WIDTH}" height="{top + 230}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {_WIDTH} {top + 230}">',
            "<title>The time to acquire and release a lease</title>",
            f"<style>{_STYLE}</style>",
            f'<rect class="paper" {size} rx="6"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _text(x: float, y: float, words: str, anchor: str = "start", style: str = "") -> str:
    kind = f' class="{style}"' if style else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{kind}>{escape(words)}</text>'


def _bars(figures: list[Figure], top: int) -> list[str]:
    parts = [_text(20, top, "Acquire + release, median ms (shorter is better)", style="title")]
    medians = sorted((figure.median_ms or 0, figure.name) for figure in figures)
    left = 290
    for row, (median, name) in enumerate(medians):
        y, length = top + 14 + row * _ROW, (_WIDTH - left - 60) * median / medians[-1][0]
        kind = "ours" if name.startswith("roomlog") else "theirs"
        parts += [
            _text(left - 8, y + 13, name, "end"),
            f'<rect class="{kind}" x="{left}" y="{y}" width="{length:.1f}" height="18" rx="2"/>',
            _text(left + length + 6, y + 13, number(median)),
        ]
    return parts


def _lines(curve: Curve, title: str, left: int, top: int) -> list[str]:
    """Both scales are logarithmic."""
    sizes = [row[0] for row in curve.rows]
    low = floor(log10(min(row[1] for row in curve.rows)))
    high = max(low + 1, ceil(log10(max(row[2] for row in curve.rows))))

    def x(size: float) -> float:
        return left + 40 + 250 * log10(size / sizes[0]) / log10(sizes[-1] / sizes[0])

    def y(milliseconds: float) -> float:
        return top + 190 - 170 * (log10(milliseconds) - low) / (high - low)

    parts = [_text(left, top, title, style="title")]
    for value in (10.0**power for power in range(low, high + 1)):
        parts.append(f'<path class="grid" d="M{left + 40} {y(value):.1f}h250"/>')
        parts.append(_text(left + 32, y(value) + 4, number(value), "end"))
    parts += [_text(x(size), top + 210, number(size), "middle") for size in sizes]
    label_y = top + 200.0
    for column, name in ((1, "median"), (2, "p99")):
        points = " ".join(f"{x(row[0]):.1f},{y(row[column]):.1f}" for row in curve.rows)
        label_y = min(label_y - 13, y(curve.rows[-1][column]) + 4)
        parts += [f'<polyline class="{name}" points="{points}"/>', _text(left + 296, label_y, name)]
    return parts

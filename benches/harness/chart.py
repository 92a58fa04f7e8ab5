"""Line charts over a shared time axis, as SVG."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

WIDTH, LEFT, RIGHT = 860, 64, 28
HEADER, PANEL, PLOT = 64, 220, 160
INK, FAINT, GRID, SHADE, LINE, DOT = (
    "#1f2328",
    "#59636e",
    "#d9dee3",
    "#f1f3f5",
    "#6aa1dd",
    "#0b4a94",
)

Point = tuple[float, float]


@dataclass
class Panel:
    title: str
    line: Sequence[Point]
    dots: Sequence[Point]


def ticks(most: float, wanted: int) -> list[float]:
    """Round steps from zero to the first that reaches `most`."""
    power = 10.0 ** math.floor(math.log10(most / wanted))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * wanted >= most)
    return [step * number for number in range(math.ceil(most / step) + 1)]


def text(x: float, y: float, words: str, style: str = f'fill="{FAINT}"') -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def draw_panel(panel: Panel, top: int, seconds: float, warm_up: float) -> Iterator[str]:
    levels = ticks(1.05 * max(value for _, value in (*panel.line, *panel.dots)), 5)
    bottom = top + PLOT

    def x(time: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * time / seconds, 1)

    def y(value: float) -> float:
        return round(bottom - PLOT * value / levels[-1], 1)

    yield text(LEFT, top - 10, panel.title, f'fill="{INK}" font-weight="bold"')
    shaded = round(x(warm_up) - LEFT, 1)
    yield f'<rect x="{LEFT}" y="{top}" width="{shaded}" height="{PLOT}" fill="{SHADE}"/>'
    for level in levels:
        yield f'<path d="M{LEFT} {y(level)}H{WIDTH - RIGHT}" stroke="{GRID}"/>'
        yield text(LEFT - 8, y(level) + 4, f"{level:,g}", f'fill="{FAINT}" text-anchor="end"')
    for time in ticks(seconds, 10):
        if time <= seconds:
            yield text(x(time), bottom + 18, f"{time:g} s", f'fill="{FAINT}" text-anchor="middle"')
    points = " ".join(f"{x(time)},{y(value)}" for time, value in panel.line)
    yield f'<polyline points="{points}" fill="none" stroke="{LINE}" stroke-linejoin="round"/>'
    for time, value in panel.dots:
        yield f'<circle cx="{x(time)}" cy="{y(value)}" r="3" fill="{DOT}"/>'


def draw(title: str, caption: str, panels: Sequence[Panel], warm_up: float) -> str:
    """The panels one above the other, with the first `warm_up` seconds shaded."""
    seconds = max(time for panel in panels for time, _ in (*panel.line, *panel.dots))
    height = HEADER + PANEL * len(panels)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
        f' viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13" role="img">',
        f"<title>{escape(title)}</title>",
        # Its own background keeps it readable on a dark page.
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(LEFT, 28, title, f'fill="{INK}" font-size="17" font-weight="bold"'),
        text(LEFT, 48, caption),
    ]
    for number, panel in enumerate(panels):
        parts += draw_panel(panel, HEADER + 28 + PANEL * number, seconds, warm_up)
    return "\n".join([*parts, "</svg>\n"])

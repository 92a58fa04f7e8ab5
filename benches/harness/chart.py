"""Line charts over a shared time axis, and bar charts, as SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

WIDTH, LEFT, RIGHT = 860, 64, 28
HEADER, PANEL, PLOT, TALL_PLOT = 64, 220, 160, 220
INK, FAINT, GRID, SHADE, LINE, DOT = (
    "#1f2328",
    "#59636e",
    "#d9dee3",
    "#f1f3f5",
    "#6aa1dd",
    "#0b4a94",
)
RIVAL = "#bc4c00"

Point = tuple[float, float]


@dataclass
class Panel:
    title: str
    line: Sequence[Point]
    dots: Sequence[Point]


@dataclass
class Curve:
    label: str
    points: Sequence[Point]


def ticks(most: float, wanted: int) -> list[float]:
    """Round steps from zero to the first that reaches `most`."""
    power = 10.0 ** math.floor(math.log10(most / wanted))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * wanted >= most)
    return [step * number for number in range(math.ceil(most / step) + 1)]


def text(x: float, y: float, words: str, style: str = f'fill="{FAINT}"') -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


@dataclass
class Axes:
    top: int
    height: int
    seconds: float
    levels: Sequence[float]

    def x(self, time: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * time / self.seconds, 1)

    def y(self, value: float) -> float:
        return round(self.top + self.height * (1 - value / self.levels[-1]), 1)

    def draw(self, title: str) -> Iterator[str]:
        yield text(LEFT, self.top - 10, title, f'fill="{INK}" font-weight="bold"')
        for level in self.levels:
            y = self.y(level)
            yield f'<path d="M{LEFT} {y}H{WIDTH - RIGHT}" stroke="{GRID}"/>'
            yield text(LEFT - 8, y + 4, f"{level:,g}", f'fill="{FAINT}" text-anchor="end"')
        for time in ticks(self.seconds, 10):
            if time <= self.seconds:
                style = f'fill="{FAINT}" text-anchor="middle"'
                yield text(self.x(time), self.y(0) + 18, f"{time:g} s", style)

    def line(self, points: Sequence[Point], style: str) -> str:
        corners = " ".join(f"{self.x(time)},{self.y(value)}" for time, value in points)
        return f'<polyline points="{corners}" fill="none" {style} stroke-linejoin="round"/>'

    def dot(self, point: Point, colour: str) -> str:
        return f'<circle cx="{self.x(point[0])}" cy="{self.y(point[1])}" r="3" fill="{colour}"/>'


def draw_panel(panel: Panel, top: int, seconds: float, warm_up: float) -> Iterator[str]:
    levels = ticks(1.05 * max(value for _, value in (*panel.line, *panel.dots)), 5)
    axes = Axes(top, PLOT, seconds, levels)
    shaded = round(axes.x(warm_up) - LEFT, 1)
    yield f'<rect x="{LEFT}" y="{top}" width="{shaded}" height="{PLOT}" fill="{SHADE}"/>'
    yield from axes.draw(panel.title)
    yield axes.line(panel.line, f'stroke="{LINE}"')
    yield from (axes.dot(point, DOT) for point in panel.dots)


def page(title: str, caption: str, height: int, body: Sequence[str]) -> str:
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
        f' viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13" role="img">',
        f"<title>{escape(title)}</title>",
        # Its own background keeps it readable on a dark page.
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(LEFT, 28, title, f'fill="{INK}" font-size="17" font-weight="bold"'),
        text(LEFT, 48, caption),
    ]
    return "\n".join([*head, *body, "</svg>\n"])


def draw(title: str, caption: str, panels: Sequence[Panel], warm_up: float) -> str:
    """The panels one above the other, with the first `warm_up` seconds shaded."""
    seconds = max(time for panel in panels for time, _ in (*panel.line, *panel.dots))
    parts: list[str] = []
    for number, panel in enumerate(panels):
        parts += draw_panel(panel, HEADER + 28 + PANEL * number, seconds, warm_up)
    return page(title, caption, HEADER + PANEL * len(panels), parts)


def compare(title: str, caption: str, quantity: str, curves: Sequence[Curve]) -> str:
    """Two curves on the same axes, each with its label by its end."""
    times, values = zip(*(point for curve in curves for point in curve.points), strict=True)
    axes = Axes(HEADER + 28, TALL_PLOT, max(times), ticks(max(*values, 1), 5))
    parts = list(axes.draw(quantity))
    for curve, colour in zip(curves, (DOT, RIVAL), strict=True):
        end = curve.points[-1]
        x, y = axes.x(end[0]), axes.y(end[1])
        # A rising curve leaves room to its right and above it.
        x, y, anchor = (x + 10, y + 18, "start") if x < WIDTH * 0.65 else (x, y - 10, "end")
        style = f'fill="{colour}" font-size="15" font-weight="bold" text-anchor="{anchor}"'
        parts += [axes.line(curve.points, f'stroke="{colour}" stroke-width="2.5"')]
        parts += [axes.dot(end, colour), text(x, y, curve.label, style)]
    return page(title, caption, axes.top + TALL_PLOT + 36, parts)


def bars(title: str, caption: str, values: Mapping[str, float]) -> str:
    """One bar for each label. The first is the one to look at, and the last is the rival."""
    start, step, thickness = LEFT + 170, 38, 26
    scale = (WIDTH - RIGHT - start - 60) / max(values.values())
    colours = [DOT, *[LINE] * (len(values) - 2), RIVAL]
    parts: list[str] = []
    for number, ((label, value), colour) in enumerate(zip(values.items(), colours, strict=True)):
        y, length = HEADER + 8 + step * number, round(value * scale)
        parts += [
            text(LEFT, y + 18, label, f'fill="{INK}"'),
            f'<rect x="{start}" y="{y}" width="{length}" height="{thickness}" fill="{colour}"/>',
            text(start + length + 8, y + 18, f"{value:,.0f}", f'fill="{INK}" font-weight="bold"'),
        ]
    return page(title, caption, HEADER + 16 + step * len(values), parts)

"""Draws meshtune's and transformers' loss curves, and their difference below, as SVG."""

import math

WIDTH = 720
HEIGHT = 400
LEFT = 64
RIGHT = 700
# The curves lie on top of each other, so one is a wide pale band and the other a thin line within it.
THEIRS = 'stroke="#f5b971" stroke-width="5"'
OURS = 'stroke="#14508c" stroke-width="1.4"'
DIFFERENCE = 'stroke="#555" stroke-width="1.2"'


def ticks(low: float, high: float, max_intervals: int) -> list[float]:
    """Round values that enclose the range, with at most about `max_intervals` intervals between them."""
    rough = (high - low or abs(high) or 1) / max_intervals
    power = 10 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / gap)
    return [index * gap for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def line(points: list[tuple[float, float]], style: str) -> str:
    return f'<polyline fill="none" {style} points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}"/>'


def x_of(step: float, steps: int) -> float:
    return LEFT + (RIGHT - LEFT) * step / steps


def panel(title: str, curves: dict[str, list[float]], top: int, bottom: int) -> list[str]:
    values = [value for curve in curves.values() for value in curve]
    marks = ticks(min(values), max(values), (bottom - top) // 26)

    def y_of(value: float) -> float:
        return bottom - (bottom - top) * (value - marks[0]) / (marks[-1] - marks[0])

    parts = [text(LEFT, top - 10, title)]
    for mark in marks:
        parts.append(line([(LEFT, y_of(mark)), (RIGHT, y_of(mark))], 'stroke="#e2e2e2"'))
        parts.append(text(LEFT - 6, y_of(mark) + 4, f"{mark:g}", "end"))
    for style, curve in curves.items():
        parts.append(line([(x_of(step, len(curve)), y_of(value)) for step, value in enumerate(curve, 1)], style))
    return parts


def draw(ours: list[float], theirs: list[float]) -> str:
    steps = len(ours)
    difference = [a - b for a, b in zip(ours, theirs, strict=True)]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" height="{HEIGHT}"'
        ' font-family="sans-serif" font-size="12" fill="#222" stroke-linejoin="round">',
        "<title>Training loss of meshtune and of transformers, and their difference</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        *panel("Training loss", {THEIRS: theirs, OURS: ours}, 30, 238),
        *panel("meshtune minus transformers", {DIFFERENCE: difference}, 278, 358),
        *(text(x_of(step, steps), 376, str(step), "middle") for step in range(0, steps + 1, max(steps // 10, 1))),
        text((LEFT + RIGHT) / 2, 393, "Step", "middle"),
    ]
    for x, style, name in ((410, OURS, "meshtune, 2 ranks"), (580, THEIRS, "transformers")):
        parts += [line([(x, 16), (x + 24, 16)], style), text(x + 30, 20, name)]
    return "\n".join([*parts, "</svg>\n"])

"""Cost against rows as an SVG: a panel for each projection, a line for each route, and the plan over them."""

import math
from collections.abc import Sequence
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from npu_forward.runtime.device.route_survey import MAX_ROWS, Curves

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#56b4e9")  # Okabe and Ito's, for colour-blind readers
_PLAN = {"stroke": "#f5c400", "stroke_width": 7, "stroke_opacity": 0.6}
_INK, _FAINT, _GRID = "#1f2328", "#59636e", "#e3e6ea"
_COLUMNS, _PANEL_WIDTH, _PANEL_HEIGHT, _HEADING = 3, 300, 235, 90
_KEYS_IN_A_ROW = 4
_LEFT, _TOP, _WIDTH, _HEIGHT = 50, 28, 232, 160  # of the axes within a panel


def _add(parent: Element, tag: str, text: str | None = None, **attributes: Any) -> Element:
    element = SubElement(parent, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()})
    element.text = text
    return element


def _styles(shapes: Sequence[Curves]) -> dict[str, dict[str, Any]]:
    """By route. A shared one is a dashed line in its family's colour."""
    colours: dict[str, str] = {}
    styles = {}
    for route in dict.fromkeys(route for curves in shapes for route in curves.routes):
        family = route.removesuffix("-shared")
        colour = colours.setdefault(family, _COLOURS[len(colours) % len(_COLOURS)])
        styles[route] = {"stroke": colour, "stroke_width": 1.6, "stroke_dasharray": "none" if route == family else "4"}
    return styles


def costs_as_svg(title: str, subtitle: str, shapes: Sequence[Curves]) -> str:
    width, height = _COLUMNS * _PANEL_WIDTH, _HEADING + math.ceil(len(shapes) / _COLUMNS) * _PANEL_HEIGHT
    size = {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "11"} | size)
    _add(svg, "title", title)
    _add(svg, "rect", width=width, height=height, fill="white")
    _add(svg, "text", title, x=14, y=24, fill=_INK, font_size=15, font_weight="bold")
    _add(svg, "text", subtitle, x=14, y=42, fill=_FAINT, font_size=12)
    styles = _styles(shapes)
    keys = [(f"all on {route}", style) for route, style in styles.items()]
    for number, (label, style) in enumerate([*keys, ("the plan chosen", _PLAN)]):
        row, column = divmod(number, _KEYS_IN_A_ROW)
        left, level = 14 + 215 * column, 62 + 16 * row
        _add(svg, "line", x1=left, x2=left + 26, y1=level, y2=level, **style)
        _add(svg, "text", label, x=left + 32, y=level + 4, fill=_INK, font_size=12)
    for number, curves in enumerate(shapes):
        row, column = divmod(number, _COLUMNS)
        corner = column * _PANEL_WIDTH + _LEFT, _HEADING + row * _PANEL_HEIGHT + _TOP
        _panel(_add(svg, "g", transform=f"translate{corner}", fill=_FAINT), curves, styles)
    return tostring(svg, encoding="unicode") + "\n"


def _tick(highest: float) -> float:
    """A round step that reaches `highest` in at most five."""
    unit = 10.0 ** math.floor(math.log10(highest / 5))
    return next(unit * factor for factor in (1, 2, 5, 10) if 5 * unit * factor >= highest)


def _panel(panel: Element, curves: Curves, styles: dict[str, dict[str, Any]]) -> None:
    highest = max(map(max, [curves.planned, *curves.routes.values()]))
    tick = _tick(highest)
    ticks = math.ceil(highest / tick)

    def x(rows: float) -> float:
        return round(rows / MAX_ROWS * _WIDTH, 1)

    def y(ms: float) -> float:
        return round(_HEIGHT - ms / (tick * ticks) * _HEIGHT, 1)

    def line(costs: list[float], style: dict[str, Any]) -> None:
        corners = []
        for index, ms in enumerate(costs):
            is_on_a_level = 0 < index < len(costs) - 1 and costs[index - 1] == ms == costs[index + 1]
            if not is_on_a_level:
                corners.append(f"{x(index + 1)},{y(ms)}")
        _add(panel, "polyline", points=" ".join(corners), fill="none", stroke_linejoin="round", **style)

    heading = _add(panel, "text", y=-10, font_size=12)
    _add(heading, "tspan", curves.role, fill=_INK, font_weight="bold")
    _add(heading, "tspan", f"{curves.shape.inputs} to {curves.shape.outputs}", dx=8)
    for step in range(ticks + 1):
        level = y(step * tick)
        _add(panel, "line", x1=0, x2=_WIDTH, y1=level, y2=level, stroke=_GRID if step else _FAINT)
        _add(panel, "text", f"{step * tick:g}", x=-6, y=level + 4, text_anchor="end")
    for rows in (16, *range(64, MAX_ROWS + 1, 64)):
        _add(panel, "line", x1=x(rows), x2=x(rows), y1=_HEIGHT, y2=_HEIGHT + 4, stroke=_FAINT)
        _add(panel, "text", str(rows), x=x(rows), y=_HEIGHT + 16, text_anchor="middle")
    _add(panel, "text", "rows", x=_WIDTH / 2, y=_HEIGHT + 31, text_anchor="middle")
    _add(panel, "text", "ms", transform=f"translate(-36,{_HEIGHT / 2}) rotate(-90)", text_anchor="middle")
    line(curves.planned, _PLAN)
    for route, costs in curves.routes.items():
        line(costs, styles[route])

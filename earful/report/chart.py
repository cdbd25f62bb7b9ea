"""Line charts and histograms, as SVG that needs no script."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np

_WIDTH, _HEIGHT = 420, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 18, 10, 26
_MOST_POINTS = 400
_STEEP_START = 0.2  # The share of a run in which its loss falls too fast to share an axis with the rest.


class Curve(NamedTuple):
    label: str
    classes: str  # For the style sheet.
    points: Sequence[tuple[int, float]]


def chart(
    curves: Sequence[Curve],
    along: str = "update",
    logarithmic: bool = False,
    percent: bool = False,
    zoom: bool = False,
) -> str:
    """Empty if there is nothing to draw. With `zoom`, the axis spans only the later part of each curve."""
    kept = [(curve, [(x, y) for x, y in curve.points if y > 0 or not logarithmic]) for curve in curves]
    drawn = [(curve, np.array(points, dtype=float)) for curve, points in kept if points]
    if not drawn:
        return ""
    last = max(1, *(points[:, 0].max() for _, points in drawn))
    low = min(points[:, 1].min() for _, points in drawn)
    if zoom:
        later = (points[points[:, 0] >= _STEEP_START * points[:, 0].max()] for _, points in drawn)
        high = max(points[:, 1].max() for points in later)
        # A training loss that falls to nothing must not flatten the validation curves.
        validated = [points[:, 1].min() for curve, points in drawn if "valid" in curve.classes.split()]
        low = max(low, min(validated, default=low) / 2)
        logarithmic = logarithmic or 0 < 10 * low < high  # A run that diverges must not flatten the others.
    else:
        high = max(points[:, 1].max() for _, points in drawn)
    y_ticks = _log_ticks(low, high) if logarithmic else _ticks(low if zoom else min(0, low), high)
    scale = np.log if logarithmic else np.asarray
    bottom, top = scale([y_ticks[0], y_ticks[-1]])

    def x_of(x: np.ndarray | float) -> np.ndarray:
        return np.asarray(np.interp(x, [0, last], [_LEFT, _WIDTH - _RIGHT]))

    def y_of(y: np.ndarray | float) -> np.ndarray:
        """What lies above the axis leaves the picture, and does not run along its edge."""
        share = np.minimum((scale(y) - bottom) / (top - bottom), 100)
        return _HEIGHT - _BOTTOM - share * (_HEIGHT - _BOTTOM - _TOP)

    parts = [_y_tick(float(y_of(tick)), f"{100 * tick:g}%" if percent else _short(tick)) for tick in y_ticks]
    parts += [
        _x_tick(float(x_of(tick)), tick) for tick in _ticks(0, last) if tick <= last and tick == int(tick)
    ]
    for curve, points in drawn:
        points = points[points[:, 1] >= min(low, y_ticks[0])]
        if not len(points):
            continue
        xs, ys = _thinned(points).T
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(x_of(xs), y_of(ys), strict=True))
        title = escape(f"{curve.label}: {ys[-1]:.4g} at {along} {xs[-1]:,.0f}")
        classes = curve.classes
        if len(xs) == 1:
            classes += " dot"
            path += "h0"
        parts.append(f'<path class="curve {classes}" d="M{path}"><title>{title}</title></path>')
    return _svg(parts)


def histogram(shares: np.ndarray, step: float, unit: str) -> str:
    """Its bins are `step` wide, and begin at 0."""
    y_ticks = _ticks(0, shares.max())
    base = _HEIGHT - _BOTTOM
    y_scale = (base - _TOP) / y_ticks[-1]
    width = (_WIDTH - _LEFT - _RIGHT) / len(shares)
    last = step * len(shares)
    parts = [_y_tick(base - tick * y_scale, f"{100 * tick:g}%") for tick in y_ticks]
    parts += [_x_tick(_LEFT + tick / step * width, tick) for tick in _ticks(0, last) if tick <= last]
    for number, share in enumerate(shares):
        outline = f"M{_LEFT + number * width:.1f} {base}v{-share * y_scale:.1f}h{0.9 * width:.1f}V{base}"
        title = f"{number * step:g} to {(number + 1) * step:g} {unit}: {share:.1%}"
        parts.append(f'<path class="bin colour0" d="{outline}"><title>{title}</title></path>')
    return _svg(parts)


def _y_tick(y: float, label: str) -> str:
    line = f'<path class="grid" d="M{_LEFT} {y:.1f}H{_WIDTH - _RIGHT}"/>'
    return f'{line}<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{label}</text>'


def _x_tick(x: float, value: float) -> str:
    return f'<text x="{x:.1f}" y="{_HEIGHT - 8}" text-anchor="middle">{_short(value)}</text>'


def _svg(parts: list[str]) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(parts)}</svg>'


def _thinned(points: np.ndarray) -> np.ndarray:
    """Keep the lowest and the highest point of each stretch, so that no spike is lost."""
    if len(points) <= _MOST_POINTS:
        return points
    stretches = np.array_split(np.arange(len(points)), _MOST_POINTS // 2)
    extremes = {rows[pick(points[rows, 1])] for rows in stretches for pick in (np.argmin, np.argmax)}
    return points[sorted({0, len(points) - 1, *extremes})]


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that span the range."""
    rough = (high - low or 1) / 4
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [number * step for number in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    first = math.floor(math.log10(low))
    last = math.floor(math.log10(high)) + 1
    step = math.ceil((last - first) / 6)
    return [10.0**power for power in range(first, last + step, step)]


def _short(number: float) -> str:
    for size, letter in ((1e6, "M"), (1e3, "k")):
        if size <= abs(number) < 1e9:
            return f"{number / size:g}{letter}"
    return f"{number:g}"

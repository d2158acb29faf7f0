"""Draw the loss as a small picture. It is an image, since an untrusted notebook loses inline SVG."""

from __future__ import annotations

import base64
from typing import NamedTuple

from nbguard.model.progress import Progress

WIDTH = 96
HEIGHT = 22
_MARGIN = 2
_LEAST_POINTS = 4
_COLOUR = "#1e88e5"  # it stands out from both white and black


class Picture(NamedTuple):
    address: str
    description: str


def picture(progress: Progress | None) -> Picture | None:
    """Return the curve of the loss, or None if there are too few points to show a shape."""
    losses = progress.curve if progress else ()
    if len(losses) < _LEAST_POINTS:
        return None
    lowest = min(losses)
    spread = max(losses) - lowest
    points = []
    for index, loss in enumerate(losses):
        height = (loss - lowest) / spread if spread else 0.5
        x = _MARGIN + index * (WIDTH - 2 * _MARGIN) / (len(losses) - 1)
        y = HEIGHT - _MARGIN - height * (HEIGHT - 2 * _MARGIN)
        points.append(f"{x:.0f},{y:.1f}")
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}"><polyline fill="none" '
        f'stroke="{_COLOUR}" stroke-width="1.5" stroke-linejoin="round" points="{" ".join(points)}"/></svg>'
    )
    address = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    return Picture(address, f"mean loss {losses[0]:.3g} to {losses[-1]:.3g}")

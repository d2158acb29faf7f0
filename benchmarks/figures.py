"""A figure is a median, with the middle half of its readings."""

import math
import statistics


def show(name: str, values: list[float], unit: str) -> float:
    median, count = statistics.median(values), len(values)
    line = f"{name:<66} {median:8.4g} {unit}"
    if count > 1:
        low, _, high = statistics.quantiles(values, method="inclusive")
        line += f"  ({low:.4g} to {high:.4g}, n={count})"
    if count >= 12:  # the ranks between which the true median lies, 95 times in 100
        rank, ordered = int((count - 1.96 * math.sqrt(count)) / 2), sorted(values)
        line += f"  median within {ordered[rank]:.4g} to {ordered[-1 - rank]:.4g}"
    print(line, flush=True)
    return median

import statistics


def show(name: str, values: list[float], unit: str) -> None:
    median, low, high = statistics.median(values), min(values), max(values)
    print(f"{name:<62} {median:8.3g} {unit}  ({low:.3g} to {high:.3g}, n={len(values)})", flush=True)

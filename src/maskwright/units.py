"""Parses and formats durations, counts and sizes."""

import re

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_MAX_RANKS_LISTED = 16


def parse_duration(value: str | float) -> float:
    """Return the seconds in `90s`, `20m`, `1h30m` or a bare number."""
    text = str(value).strip().lower().replace(" ", "").replace("min", "m")
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if not re.fullmatch(r"(\d+(\.\d+)?[smhd])+", text):
        raise ValueError("it should be a duration such as 90s, 20m or 24h")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(r"([\d.]+)([smhd])", text))


def parse_count(value: str | float) -> int:
    """Return the number in `5000`, `2.5M`, `10B` or `1e9`."""
    text = re.sub("[_,]", "", str(value).strip().lower())
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d{1,2})?)([kmbt]?)", text)
    if not match:
        raise ValueError("it should be a positive count such as 5000, 20M or 1e9")
    number, suffix = match.groups()
    return round(float(number) * _MULTIPLES[suffix])


def duration(seconds: float) -> str:
    """Format seconds in their two largest units, as `1h05m`."""
    whole = max(0, round(seconds))
    for big, small in (("d", "h"), ("h", "m"), ("m", "s")):
        if whole >= _SECONDS[big]:
            num_big, rest = divmod(whole, _SECONDS[big])
            num_small = rest // _SECONDS[small]
            return f"{num_big}{big}{num_small:02}{small}"
    return f"{whole}s"


def count(number: float) -> str:
    """Format a count to three digits, as `2.5M`."""
    return _scaled(number, ["", "k", "M", "B", "T"])


def size(num_bytes: float) -> str:
    """Format bytes in decimal units, as `1.5 GB`."""
    return _scaled(num_bytes, [" bytes", " kB", " MB", " GB", " TB"])


def score(metric: str, value: float) -> str:
    """Format a metric to three places; or to four digits if it is `mse`, which is in the labels' units."""
    return f"{value:.4g}" if metric == "mse" else f"{value:.3f}"


def plural(number: int, noun: str) -> str:
    """Format a number with its noun, as `1 step` or `2,000 steps`."""
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def ranks(numbers: list[int]) -> str:
    """Format rank numbers, as `rank 3` or `ranks 0, 1`; a long list is cut short."""
    noun = "rank" if len(numbers) == 1 else "ranks"
    listed = ", ".join(map(str, numbers[:_MAX_RANKS_LISTED]))
    if len(numbers) > _MAX_RANKS_LISTED:
        listed += f" and {len(numbers) - _MAX_RANKS_LISTED} more"
    return f"{noun} {listed}"


def _scaled(number: float, suffixes: list[str]) -> str:
    for suffix in suffixes[:-1]:
        if number < 999.5:  # anything larger would round to 1000
            return f"{number:.3g}{suffix}"
        number /= 1000
    return f"{number:.3g}{suffixes[-1]}"

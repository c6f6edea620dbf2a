"""Quantities as people type and read them."""

import re

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def parse_duration(value: str | float) -> float:
    """Seconds in `90s`, `20m`, `1h30m` or a bare number."""
    text = str(value).strip().lower().replace(" ", "").replace("min", "m")
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if not re.fullmatch(r"(\d+(\.\d+)?[smhd])+", text):
        raise ValueError("it should be a duration such as 90s, 20m or 24h")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(r"([\d.]+)([smhd])", text))


def parse_count(value: str | float) -> int:
    """The number in `5000`, `2.5M`, `10B` or `1e9`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d{1,2})?)([kmbt]?)", re.sub("[_,]", "", str(value).strip().lower()))
    if not match:
        raise ValueError("it should be a positive count such as 5000, 20M or 1e9")
    return round(float(match[1]) * _MULTIPLES[match[2]])


def duration(seconds: float) -> str:
    whole = max(0, round(seconds))
    for big, small in ("dh", "hm", "ms"):
        if whole >= _SECONDS[big]:
            return f"{whole // _SECONDS[big]}{big}{whole % _SECONDS[big] // _SECONDS[small]:02}{small}"
    return f"{whole}s"


def count(number: float) -> str:
    return _scaled(number, ["", "k", "M", "B", "T"])


def size(num_bytes: float) -> str:
    return _scaled(num_bytes, [" bytes", " kB", " MB", " GB", " TB"])


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def ranks(numbers: list[int]) -> str:
    listed = ", ".join(map(str, numbers[:16])) + (f" and {len(numbers) - 16} more" if len(numbers) > 16 else "")
    return f"rank{'' if len(numbers) == 1 else 's'} {listed}"


def _scaled(number: float, suffixes: list[str]) -> str:
    for suffix in suffixes[:-1]:
        if number < 999.5:
            return f"{number:.3g}{suffix}"
        number /= 1000
    return f"{number:.3g}{suffixes[-1]}"

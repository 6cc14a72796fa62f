"""Parses and formats sizes, durations and names for people."""

import math
import re
from collections.abc import Sequence

_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_MOST_CHARACTERS = 100
_LONGEST_S = 1000 * 366 * 86400
_SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}


def parse_size(text: str) -> int:
    """Return a size in bytes. GB is 1000^3; GiB, Gi (as in Kubernetes) and G (as in df) are 1024^3."""
    spelling = _spelling(text)
    if re.fullmatch(_NUMBER, spelling):
        if float(spelling) == 0:
            return 0
        raise ValueError(f"{text!r} is ambiguous without a unit; write {spelling}GiB or {spelling}MB")
    match = re.fullmatch(_NUMBER + r"\s*(?:b|bytes?|([kmgtp])(b|ib|i)?)", spelling)
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 100GiB, 500MB or 1.5T")
    number, prefix, ending = match.groups()
    power = "kmgtp".index(prefix) + 1 if prefix else 0
    return round(float(number) * math.pow(1000 if ending == "b" else 1024, power))


def parse_duration(text: str) -> float:
    """Return the seconds in text such as `90s`, `1h30m` or `2 days`. A bare number counts seconds."""
    spelling = _spelling(text)
    if re.fullmatch(_NUMBER, spelling):
        spelling += "s"
    part = _NUMBER + r"\s*([a-z]+)\s*"
    parts = re.findall(part, spelling)
    if not re.fullmatch(f"(?:{part})+", spelling) or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f"{text!r} is not a duration; write it like 30s, 5m, 1h30m or 2d")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds > _LONGEST_S:
        raise ValueError(f"{text!r} is longer than the limit of 1000 years")
    return seconds


def _spelling(text: str) -> str:
    if len(text.strip()) > _MOST_CHARACTERS:
        raise ValueError(f"{text[:20]!r}... is longer than the limit of {_MOST_CHARACTERS} characters")
    return text.strip().lower()


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size) < 1000 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} {unit}" if unit == "B" or abs(size) >= 100 else f"{size:.1f} {unit}"


def format_duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length or seconds == length:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:.0f}s" if seconds >= 2 else f"{seconds:.2g}s"


def format_score(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.4g}"


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_list(names: Sequence[str], most: int = 10) -> str:
    """Join names with commas. Of a long list, give the first few and the number of the rest."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def format_nodes(ranks: Sequence[int]) -> str:
    return f"node{'s' * (len(ranks) != 1)} {format_list(list(map(str, ranks)))}"


def printable(text: object) -> str:
    """Return the text on one line, with control characters and undecodable bytes escaped."""
    return "".join(char if char.isprintable() else _escaped(char) for char in str(text))


def _escaped(char: str) -> str:
    is_raw_byte = "\udc80" <= char <= "\udcff"
    return f"\\x{ord(char) - 0xDC00:02x}" if is_raw_byte else ascii(char)[1:-1]

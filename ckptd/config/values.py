"""Defines the types of setting that can be written in more than one way, such as sizes and durations."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from msgspec import Struct
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator, WithJsonSchema

from ckptd.config.mirror_url import parse_mirror_url
from ckptd.model.scores import Metric
from ckptd.units import parse_duration, parse_size


class Floor(Struct, frozen=True):
    """An amount that must stay free, given either as a number or as a percentage of the total."""

    amount: int = 0
    percent: float = 0.0

    def __str__(self) -> str:
        return f"{self.percent:g}%" if self.percent else str(self.amount)

    def of(self, total: int) -> int:
        """Return the amount for a filesystem of this total."""
        return self.amount + int(total * self.percent / 100)


def _percent(text: str) -> Floor | None:
    """Parse a percentage. Return None if the text does not end with `%`."""
    if not text.strip().endswith("%"):
        return None
    number = text.strip().removesuffix("%").strip()
    if not number.replace(".", "", 1).isdecimal() or float(number) > 100:
        raise ValueError(f"{text!r} is not a percentage from 0% to 100%")
    return Floor(percent=float(number))


def _inodes(value: Any) -> Floor:
    if floor := _percent(str(value)):
        return floor
    if not str(value).strip().isdecimal():
        raise ValueError(f"{value!r} is neither a count nor a percentage")
    return Floor(int(value))


def _share(value: Any) -> float:
    floor = _percent(str(value))
    if not floor or not floor.percent:
        raise ValueError(f"{value!r} is not a percentage above 0%; write it like 20%")
    return floor.percent / 100


def page_name(path: Path) -> Path:
    """Refuse any name but a web page's, so that a slip cannot overwrite a save."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"the name of the page must end in .html, and {path.name!r} does not")
    return path


def _path(value: Any) -> Path:
    if not isinstance(value, str | Path) or not str(value).strip():
        raise ValueError(f"{value!r} is not a path; put it in quotes")
    if str(value).startswith("path:"):
        raise ValueError(f"{value!r} was read as one word; put an ordinary space after `path:`")
    if re.match(r"\s*\w[\w+.-]*://", str(value)):
        raise ValueError(f"{value!r} is a URL, and this must be a path; only mirror.to takes a URL")
    return Path(os.path.abspath(os.path.expanduser(value)))


def _listed(value: Any) -> Any:
    """Split comma-separated text into a list. Return any other value as it is."""
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _metrics(value: Any) -> tuple[Metric, ...]:
    if value is None:
        return ()
    value = _listed(value)
    items = value if isinstance(value, list | tuple) else [value]
    texts = []
    for item in items:
        if isinstance(item, dict):  # YAML reads an unquoted `eval_loss: min` as a mapping
            texts += [f"{name}:{mode}" for name, mode in item.items()]
        else:
            texts.append(str(item))
    return tuple(map(Metric.parse, texts))


def _not_boolean(value: Any) -> Any:
    """Reject a boolean, which pydantic would accept as 0 or 1."""
    if isinstance(value, bool):
        raise ValueError(f"{value!r} is not a count")
    return value


def _period(value: Any) -> float:
    if not (seconds := parse_duration(str(value))):
        raise ValueError("must be longer than 0s")
    return seconds


def _period_or_never(value: Any) -> float | None:
    return None if str(value).strip().lower() in ("never", "off", "false", "none") else _period(value)


def _word(value: Any) -> Any:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _address(value: Any) -> tuple[str, int]:
    host, _, port = str(value).strip().rpartition(":")
    if not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"{value!r} is not a port; write it like 9184, or 0.0.0.0:9184 to serve other hosts")
    return host.strip("[]") or "127.0.0.1", int(port)


def _command(value: Any) -> Any:
    if not isinstance(value, list | tuple) or not value or not all(isinstance(word, str) for word in value):
        raise ValueError(
            'must be a list of words, since no shell is used: [rclone, copy, "{checkpoint}", "s3:b"]'
        )
    return value


def _schema_with_examples(*examples: str) -> WithJsonSchema:
    """Return the JSON schema of a value that may be text or a number, with examples."""
    return WithJsonSchema({"type": ["string", "number"], "examples": list(examples)})


Count = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0)]
Positive = Annotated[int, BeforeValidator(_not_boolean), Field(ge=1)]
Size = Annotated[int, PlainValidator(lambda value: parse_size(str(value))), _schema_with_examples("100GiB")]
Rate = Annotated[
    int,
    PlainValidator(lambda value: parse_size(str(value).lower().removesuffix("/s"))),
    _schema_with_examples("200MB/s"),
]
Duration = Annotated[
    float, PlainValidator(lambda value: parse_duration(str(value))), _schema_with_examples("30s")
]
Period = Annotated[float, PlainValidator(_period), _schema_with_examples("1m", "6h")]
PeriodOrNever = Annotated[
    float | None, PlainValidator(_period_or_never), _schema_with_examples("7d", "never")
]
SpaceFloor = Annotated[
    Floor,
    PlainValidator(lambda value: _percent(str(value)) or Floor(parse_size(str(value)))),
    _schema_with_examples("100GiB", "10%"),
]
Share = Annotated[float, PlainValidator(_share), WithJsonSchema({"type": "string", "examples": ["20%"]})]
InodeFloor = Annotated[Floor, PlainValidator(_inodes), _schema_with_examples("10000", "5%")]
FilePath = Annotated[Path, PlainValidator(_path), WithJsonSchema({"type": "string"})]
PagePath = Annotated[FilePath, AfterValidator(page_name)]
MirrorUrl = Annotated[str, PlainValidator(parse_mirror_url), WithJsonSchema({"type": "string"})]
MetricList = Annotated[
    tuple[Metric, ...],
    PlainValidator(_metrics),
    PlainSerializer(lambda metrics: list(map(str, metrics))),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}, "examples": ["eval_loss:min"]}),
]
Address = Annotated[tuple[str, int], PlainValidator(_address), _schema_with_examples("9184", "0.0.0.0:9184")]
Command = Annotated[tuple[str, ...], BeforeValidator(_command)]
Listed = BeforeValidator(_listed)
Names = Annotated[tuple[str, ...], Listed]
Word = BeforeValidator(_word)

"""Merges the file, `CKPTD_*` variables and flags, in rising order, and words what is wrong with them."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ckptd.config.settings import Hook, OwnLayout, Policy, Section, Settings
from ckptd.errors import UsageError

MAX_CONFIG_BYTES = 1 << 20
_PREFIX = "CKPTD_"
# The flags' short names work as variables too.
_SHORT_NAMES = {"metric": "keep.metric", "min_free": "disk.min_free", "budget": "disk.budget"}
_NOT_SETTINGS = {"config", "resume", "event", "checkpoint", "run", "step", "message"}

_LISTED: dict[str, type[Section]] = {"hooks": Hook, "layouts": OwnLayout}

Raw = dict[str, Any]


def setting_names(section: type[Section] = Settings, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from setting_names(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name


def load_settings(
    file: Path | None = None,
    flags: Mapping[str, Any] = {},
    paths: Sequence[Path] = (),
    environment: Mapping[str, str] = os.environ,
) -> Settings:
    """`flags` is keyed by dotted name. `paths` replace `watch`, but inherit from an entry above them."""
    file = file or (Path(environment["CKPTD_CONFIG"]) if environment.get("CKPTD_CONFIG") else None)
    raw = _read_file(file.expanduser()) if file else {}
    sources = {}
    given = [(name, value, "the command line") for name, value in flags.items() if value is not None]
    for name, value, source in [*_from_environment(environment), *given]:
        raw = _merged(raw, _normalised({name: value}))
        sources[name] = source
    entries = _entries(raw.get("watch"))
    if paths:
        entries = [_entry_for(path, entries) for path in paths]
    inherited = {name: value for name, value in raw.items() if name in Policy.model_fields}
    try:
        # On their own first, so that a wrong value is reported once and not for each entry.
        Settings.model_validate(_without_nulls(raw | {"watch": []}))
        watch = [_without_nulls(_merged(inherited, entry)) for entry in entries]
        return Settings.model_validate(_without_nulls(raw) | {"watch": watch})
    except ValidationError as error:
        raise UsageError("\n".join(_explain(each, sources, file) for each in error.errors())) from None


class _StrictLoader(yaml.SafeLoader):
    """YAML would let a repeated key win silently, and read `010` as 8 and `1:30` as 90."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := _spelling(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> str:
        return str(node.value)


for _kind in ("int", "float", "timestamp"):
    _StrictLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", _StrictLoader.construct_number)


def _read_file(file: Path) -> Raw:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise UsageError(f"{file} is larger than {MAX_CONFIG_BYTES} bytes, so it is no config file")
        raw = yaml.load(content, _StrictLoader)
        if raw is not None and not isinstance(raw, dict):
            raise UsageError(f"{file} must hold `key: value` lines; see config.example.yaml")
        return _normalised(raw or {})
    except OSError as error:
        raise UsageError(f"cannot read the config file {file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tabs = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise UsageError(f"{file}{line}: {error.problem}{tabs}") from None
    except yaml.YAMLError:
        raise UsageError(f"{file} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except RecursionError:
        raise UsageError(f"{file} is nested too deeply") from None


def _spelling(key: object) -> str:
    return re.sub(r"[-\s]+", "_", str(key).strip().lower())


def _normalised(raw: Mapping[Any, Any], depth: int = 0) -> Raw:
    """Keys in one spelling, with `keep.latest` unfolded. Values, such as metric names, stay as typed."""
    result: Raw = {}
    for key, value in raw.items():
        name, _, rest = _spelling(key).partition(".")
        value = {rest: value} if rest else value
        if isinstance(value, dict) and name != "metric" and not depth:
            value = _normalised(value, depth + 1)
        if name in _LISTED and value is not None and not depth:
            items = value if isinstance(value, list) else [value]
            value = [_normalised(item, 1) if isinstance(item, dict) else item for item in items]
        result = _merged(result, {name: value})
    return result


def _merged(base: Raw, over: Raw) -> Raw:
    both = {
        name for name, value in over.items() if isinstance(value, dict) and isinstance(base.get(name), dict)
    }
    return base | {name: base[name] | value if name in both else value for name, value in over.items()}


def _without_nulls(raw: Raw) -> Raw:
    """An empty value stands for the default, so an entry can turn off what it would inherit."""
    return {
        name: {key: item for key, item in value.items() if item is not None}
        if isinstance(value, dict)
        else value
        for name, value in raw.items()
        if value is not None
    }


def _entries(watch: object) -> list[Raw]:
    items = watch if isinstance(watch, list) else [watch]
    return [
        _normalised(item) if isinstance(item, dict) else {"path": item} for item in items if item is not None
    ]


def _entry_for(path: Path, entries: list[Raw]) -> Raw:
    def place(value: object) -> Path:
        return Path(os.path.realpath(os.path.expanduser(str(value))))

    above = [entry for entry in entries if place(path).is_relative_to(place(entry.get("path")))]
    return max(above, key=lambda entry: len(place(entry.get("path")).parts), default={}) | {"path": path}


def _from_environment(environment: Mapping[str, str]) -> Iterator[tuple[str, Any, str]]:
    known = {name.replace(".", "_"): name for name in setting_names()} | _SHORT_NAMES
    for variable, value in sorted(environment.items()):
        spelling = variable.removeprefix(_PREFIX).lower().replace("__", "_")
        if not variable.startswith(_PREFIX) or spelling in _NOT_SETTINGS or not value.strip():
            continue
        if spelling in known:
            yield known[spelling], _from_text(known[spelling], value, variable), variable
        # Only near misses are refused, since Kubernetes sets variables for any Service called ckptd-*.
        elif "port" not in spelling.split("_") and (
            near := difflib.get_close_matches(spelling, known, 1, 0.8)
        ):
            raise UsageError(f"{variable} is no setting; did you mean {_PREFIX}{near[0].upper()}?")


def _from_text(name: str, text: str, source: str) -> Any:
    if text.lstrip().startswith("["):
        try:
            return yaml.load(text, _StrictLoader)
        except yaml.YAMLError:
            raise UsageError(f'{source} starts like a list but is none; write it like ["a", "b"]') from None
    return text.split(os.pathsep) if name == "watch" else text


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """The `--set NAME=VALUE` flags."""
    parsed = {}
    for assignment in assignments:
        name, is_pair, value = assignment.partition("=")
        if not is_pair:
            raise UsageError(f"--set takes NAME=VALUE, such as keep.every_steps=1000, not {assignment!r}")
        parsed[_spelling(name)] = _from_text(_spelling(name), value, f"--set {name}")
    return parsed


def _explain(error: ErrorDetails, sources: dict[str, str], file: Path | None) -> str:
    location = error["loc"]
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        typed = ".".join(map(str, location[2:] if location[0] == "watch" else location))
        names = [*setting_names(), *Settings.model_fields, "path"]
        near = difflib.get_close_matches(typed, names, 1) or [
            n for n in names if n.endswith(f".{location[-1]}")
        ]
        if section := next((kind for key, kind in _LISTED.items() if key in location[:-1]), None):
            message = f"no such key; the keys here are {', '.join(section.model_fields)}"
        elif near == [typed]:
            message = "this setting belongs at the top of the file, not in a watch entry"
        else:
            message = f"no such setting; did you mean {near[0]}?" if near else "no such setting"
    elif error["type"] == "model_type":
        message = f"must be a section with keys of its own, not {error['input']!r}"
    elif error["type"] not in ("value_error", "missing"):
        message = f"{message[0].lower()}{message[1:]}, not {error['input']!r}"
    source = sources.get(name) or file
    return f"{name or 'settings'}: {message}" + (f" (in {source})" if source else "")

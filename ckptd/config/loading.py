"""Merges the file, `CKPTD_*` variables and flags, in rising order, and words what is wrong with them."""

import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ckptd.config.settings import Hook, Keep, OwnLayout, Policy, Section, Settings
from ckptd.config.yaml_text import key_spelling, parse_settings, parse_yaml, read_yaml
from ckptd.errors import UsageError
from ckptd.model.folder_rules import Rule

_PREFIX = "CKPTD_"
# The flags' short names work as variables too.
_SHORT_NAMES = {
    "metric": "keep.metric",
    "min_free": "disk.min_free",
    "budget": "disk.budget",
    "mirror": "mirror.to",
}
_HOOK_VALUES = {"event", "checkpoint", "run", "step", "message", "code", "identity"}
_NOT_SETTINGS = {"config", "resume", "exec_id", *_HOOK_VALUES}

_COMMAND_LINE = "the command line"
# None of these runs a command or sends anything.
_IN_A_RULES_FILE = ("keep", "guard", "scores", "layouts", "ignore")

_LISTED: dict[str, type[Section]] = {"hooks": Hook, "layouts": OwnLayout}

Raw = dict[str, Any]


class _MirrorChoice(NamedTuple):
    flag: str | None  # it is the mirror of the very path that was typed
    configured: object
    is_used: bool  # by the command
    is_needed: bool  # the command must not go on without it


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
    uses_mirror: bool = True,
    needs_mirror: bool = True,
) -> Settings:
    """Load and check the settings. Raises UsageError.

    `flags` is keyed by dotted name. `paths` replace `watch`, but inherit from an entry above them.
    With `needs_mirror`, a path that lies outside the entries of a configured mirror is refused.
    """
    file = file or (Path(environment["CKPTD_CONFIG"]) if environment.get("CKPTD_CONFIG") else None)
    raw = _normalised(read_yaml(Path(os.path.expanduser(file)))) if file else {}
    sources = {}
    given = [(name, value, _COMMAND_LINE) for name, value in flags.items() if value is not None]
    for name, value, source in [*_from_environment(environment), *given]:
        raw = _merged(raw, _normalised({name: value}))
        sources[name] = source
    entries = _entries(raw.get("watch"))
    if paths:
        flag = flags.get("mirror.to", flags.get("mirror"))
        mirror = _MirrorChoice(
            flag if isinstance(flag, str) else None, _mirror_in(raw), uses_mirror, needs_mirror
        )
        watched = {_resolved(entry.get("path")) for entry in entries}
        if watched and watched != set(map(_resolved, paths)) and "report_file" not in flags:
            raw.pop("report_file", None)  # that page is about other paths
        entries = [_entry_for(path, entries, mirror) for path in paths]
    inherited = {name: value for name, value in raw.items() if name in Policy.model_fields}
    inherited["has_typed_metric"] = sources.get("keep.metric") == _COMMAND_LINE
    try:
        # On their own first, so that a wrong value is reported once and not for each entry.
        Settings.model_validate(_without_nulls(raw | {"watch": []}))
        watch = [_without_nulls(_merged(inherited, entry)) for entry in entries]
        return Settings.model_validate(_without_nulls(raw) | {"watch": watch})
    except ValidationError as error:
        raise UsageError("\n".join(_explain(detail, sources, file) for detail in error.errors())) from None


def parse_rules(content: bytes, file: Path) -> tuple[Rule, ...]:
    """Return what a `.ckptd.yaml` sets. Raises UsageError, whose message leaves the file's path out."""
    raw = _normalised(parse_settings(content, file.name))
    for name in (name for name in raw if name not in _IN_A_RULES_FILE):
        meant = f"; did you mean keep.{name}?" if name in Keep.model_fields else ""
        raise UsageError(f"{name}: it may set only {', '.join(_IN_A_RULES_FILE)}{meant}")
    try:
        policy = Policy.model_validate(_without_nulls(raw))
    except ValidationError as error:
        raise UsageError("\n".join(_explain(detail, {}, None) for detail in error.errors())) from None
    values = dict(policy) | {"layouts": policy.declared_layouts}
    rules = [Rule(name, values[name], file) for name in raw if name != "keep"]
    if "keep" in raw:
        named = Keep.model_fields if raw["keep"] is None else raw["keep"]
        if unknown := named.keys() - Keep.model_fields.keys():  # with no value, which validation drops
            raise UsageError(f"keep.{min(unknown)}: no such setting")
        rules += [Rule(f"keep.{name}", getattr(policy.keep, name), file) for name in named]
    return tuple(rules)


def _normalised(raw: Mapping[Any, Any], depth: int = 0) -> Raw:
    """Return the keys in one spelling, with `keep.latest` unfolded. Values stay as typed."""
    result: Raw = {}
    for key, value in raw.items():
        name, _, rest = key_spelling(key).partition(".")
        value = {rest: value} if rest else value
        if name == "mirror" and isinstance(value, str) and not depth:
            value = {"to": value}
        if isinstance(value, dict) and name != "metric" and (not depth or name == "keep"):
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
    both -= {"metric"}
    return base | {
        name: _merged(base[name], value) if name in both else value for name, value in over.items()
    }


def _without_nulls(raw: Raw) -> Raw:
    """Drop empty values. They stand for the default, so an entry can turn off what it would inherit."""
    return {
        name: _without_nulls(value) if isinstance(value, dict) and name != "metric" else value
        for name, value in raw.items()
        if value is not None
    }


def _entries(watch: object) -> list[Raw]:
    items = watch if isinstance(watch, list) else [watch]
    return [
        _normalised(item) if isinstance(item, dict) else {"path": item} for item in items if item is not None
    ]


def _mirror_in(raw: Raw, inherited: object = None) -> object:
    section = raw.get("mirror", {})
    return section.get("to", inherited) if isinstance(section, dict) else None


def _resolved(path: object) -> Path:
    return Path(os.path.realpath(os.path.expanduser(str(path))))


def _entry_for(path: Path, entries: list[Raw], mirror: _MirrorChoice) -> Raw:
    """Return the entry above `path`, moved there. Its mirror moves down by the same folders."""
    above = [entry for entry in entries if _resolved(path).is_relative_to(_resolved(entry.get("path")))]
    entry = max(above, key=lambda entry: len(_resolved(entry.get("path")).parts), default={})
    url = _mirror_in(entry, mirror.configured)
    moved = {"path": path, "rules_from": str(_resolved(entry.get("path"))) if entry else None}
    if mirror.flag or not mirror.is_used:
        url = mirror.flag
    elif entry:
        below = _resolved(path).relative_to(_resolved(entry.get("path")))
        entry = entry | {"path_in_mirror": "/".join(below.parts)}
    elif url and entries:
        if mirror.is_needed:
            raise UsageError(f"mirror.to is for the watched paths, and {path} is in none; give --mirror")
        url = None
    is_section = isinstance(entry.get("mirror", {}), dict)
    return _merged(entry, moved | ({"mirror": {"to": url}} if is_section else {}))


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
            raise UsageError(f"{variable} is not a setting; did you mean {_PREFIX}{near[0].upper()}?")


def _from_text(name: str, text: str, source: str) -> Any:
    if text.lstrip().startswith("["):
        try:
            return parse_yaml(text, source)
        except UsageError:
            raise UsageError(f'{source} starts like a list but is none; write it like ["a", "b"]') from None
    return text.split(os.pathsep) if name == "watch" else text


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse the `--set NAME=VALUE` flags."""
    parsed = {}
    for assignment in assignments:
        name, is_pair, value = assignment.partition("=")
        if not is_pair:
            raise UsageError(f"--set takes NAME=VALUE, such as keep.every_steps=1000, not {assignment!r}")
        parsed[key_spelling(name)] = _from_text(key_spelling(name), value, f"--set {name}")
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

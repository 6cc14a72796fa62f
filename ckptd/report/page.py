"""Writes a report as one HTML page that loads nothing else."""

import base64
import hashlib
import os
import time
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from ckptd import __version__
from ckptd.layouts.access import access_for_copy, access_of, create_file
from ckptd.model.access import PRIVATE, Access
from ckptd.model.problems import by_run
from ckptd.report.contents import Contents, RunRow
from ckptd.report.deletions import MOST_DELETIONS, RECENT_DAYS
from ckptd.units import format_count, format_duration, format_score, format_size, printable

_SPARK_POINTS, _SPARK_WIDTH, _SPARK_HEIGHT = 24, 72, 18


def write_page(contents: Contents, sources: Sequence[Path], file: Path) -> None:
    """Replace `file` in one step. Only those who can read all the sources can read it."""
    temporary = file.with_name(f".ckptd-report-{os.urandom(8).hex()}")
    text = render(contents)
    try:
        with create_file(temporary, _access(sources, file)) as page:
            page.write(text.encode())
        os.replace(temporary, file)
    finally:
        temporary.unlink(missing_ok=True)


def first_private(sources: Sequence[Path], file: Path) -> Path | None:
    """Return a source that keeps the page from being readable by everyone."""
    if access_of(file).is_public:
        return None
    for source in filter(_may_exist, sources):
        try:
            if not access_for_copy([source], file).is_public:
                return source
        except OSError:
            return source
    return None


def _access(sources: Sequence[Path], file: Path) -> Access:
    try:
        access = access_for_copy([path for path in sources if _may_exist(path)] or [file.parent], file)
    except OSError:
        return PRIVATE
    os.umask(mask := os.umask(0o077))
    # It speaks of everyone's runs, so it stays the writer's own. It takes a group only to be read by that.
    return Access(access.mode & 0o644 & ~mask, -1 if access.is_public else access.group)


def _may_exist(path: Path) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)
    return True


def render(contents: Contents) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "size": format_size,
        "duration": format_duration,
        "score": format_score,
        "count": format_count,
        "with_code": _with_code,
        "sparkline": _sparkline,
        "short": lambda path: _short(Path(path), contents.paths),
        "ago": lambda when: format_duration(max(1, contents.made - when)),
    }
    style, script = _text("page.css"), _text("page.js")
    return environment.from_string(_text("page.html")).render(
        report=contents,
        version=__version__,
        made=time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(contents.made)),
        states=Counter(run.state for run in contents.runs),
        problems=by_run(contents.problems, (str(run.path) for run in contents.runs)),
        plots=_plots(contents.runs),
        recent_days=RECENT_DAYS,
        most_deletions=MOST_DELETIONS,
        style=Markup(style),
        script=Markup(script),
        policy=f"default-src 'none'; img-src data:; style-src {_digest(style)}; script-src {_digest(script)}",
    )


def _text(name: str) -> str:
    return (files("ckptd.report") / "templates" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _short(path: Path, roots: Sequence[Path]) -> Path | str:
    """Return a path from the report's only root, or else whole."""
    if len(roots) != 1 or not path.is_relative_to(roots[0]):
        return path
    return path.name or path if path == roots[0] else path.relative_to(roots[0])


def _with_code(message: str) -> Markup:
    """Set what stands between backticks as code."""
    parts = map(escape, printable(message).split("`"))
    if message.count("`") != 2:  # with more, one may belong to a name
        return Markup("`").join(parts)
    return Markup("{}<code>{}</code>{}").format(*parts)


def _sparkline(run: RunRow) -> str:
    """Return the points of a small line that shows how the score has moved."""
    scored = sorted((save.step, save.score) for save in run.saves if None not in (save.step, save.score))
    scores = [
        score / 2 for _, score in scored if score is not None
    ]  # halved, so that no difference overflows
    if len(scores) < 2:
        return ""
    count, low = min(len(scores), _SPARK_POINTS), min(scores)
    shown, span = (
        [scores[index * (len(scores) - 1) // (count - 1)] for index in range(count)],
        max(scores) - low,
    )
    heights = ((score - low) / span if span else 0.5 for score in shown)
    return " ".join(
        f"{index * _SPARK_WIDTH // (count - 1)},{round(_SPARK_HEIGHT * (1 - height))}"
        for index, height in enumerate(heights)
    )


def _plots(runs: Sequence[RunRow]) -> dict[str, object]:
    """Return what the script draws from. A text that many saves share is stored once, and named by number."""
    numbers: dict[str, int] = {}

    def text(words: str) -> int:
        return numbers.setdefault(words, len(numbers))

    plots = [
        [
            *map(text, (run.evidence, run.counts, run.metric or "")),
            [
                [
                    save.step,
                    None if save.score is None else float(f"{save.score:.6g}"),
                    *map(
                        text,
                        (save.name, save.series, format_size(save.bytes), " ".join(save.marks), save.why),
                    ),
                ]
                for save in run.saves
            ],
        ]
        for run in runs
    ]
    return {"runs": plots, "texts": list(map(printable, numbers))}

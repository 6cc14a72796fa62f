"""How `status` and `report` show many problems in a few lines."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence

from ckptd.cli.render.tables import problem_lines, wrapped
from ckptd.model.problems import Problem, by_run, most_urgent_first
from ckptd.units import format_count, format_list

_MOST_NAMES = 5


def grouped_problem_lines(problems: Sequence[Problem], runs: Collection[str], examples: int = 3) -> list[str]:
    """Show each kind of problem, the most urgent first, with one example from each of its first few runs."""
    by_code = defaultdict(list)
    for problem in most_urgent_first(problems):
        by_code[problem.code].append(problem)
    lines = []
    for code, found in by_code.items():
        groups = list(by_run(found, runs).items())
        for place, (first, *others) in groups[:examples]:
            more = f" (and {len(others)} more like it in {place})" if others else ""
            lines += problem_lines(code, first.path, first.message + more, first.fix)
        if rest := [place for place, _ in groups[examples:]]:
            lines += wrapped(f"{code} in {format_count(len(rest), 'more folder')}: {_briefly(rest)}")
    return lines


def _briefly(paths: Sequence[str]) -> str:
    folders = [os.path.dirname(path) for path in paths]
    above = os.path.commonpath(folders) if all(map(os.path.isabs, folders)) else os.sep
    if len(paths) == 1 or above == os.sep:
        return format_list(paths, _MOST_NAMES)
    return f"{format_list([os.path.relpath(path, above) for path in paths], _MOST_NAMES)}, below {above}"

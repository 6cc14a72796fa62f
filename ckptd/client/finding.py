"""What a path that someone typed stands for: a tree of runs, one run, or one save in a run."""

import os
from dataclasses import dataclass
from pathlib import Path

from ckptd.errors import TryAgain, UsageError
from ckptd.layouts.scan import STATE_FOLDER, parse_entry
from ckptd.model.files import ReadOptions
from ckptd.survey.run import Run
from ckptd.survey.tree import Tree

StrPath = str | os.PathLike[str]

# From a file inside a guarded copy up to its run.
_LEVELS_UP = 5


@dataclass
class Target:
    path: Path
    tree: Tree
    key: str | None = None  # set if the path is one save, or lies inside one

    @property
    def runs(self) -> list[Run]:
        return [self.tree.runs[path] for path in sorted(self.tree.runs)]

    def fresh(self, run: Run) -> Run | None:
        self.tree.scan([run.path])
        self.check_listable(run.path)
        return self.tree.runs.get(run.path)

    def check_listable(self, *folders: Path) -> None:
        """A folder that cannot be listed must never pass for an empty one."""
        for folder in folders or self.tree.listings:
            error = self.tree.listings[folder].error if folder in self.tree.listings else None
            if error and not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise TryAgain(
                    f"{folder} cannot be listed: {error.strerror}; check its permissions and its mount"
                )

    def the_save(self) -> tuple[Run, str]:
        if not os.path.lexists(self.path):
            raise UsageError(f"{self.path} does not exist")
        if self.key is None:
            raise UsageError(f"{self.path} is no checkpoint; `ckptd ls` lists those of a run")
        return self.runs[0], self.key


def resolved(path: StrPath) -> Path:
    if not os.fspath(path):
        raise UsageError("the path is empty")
    return Path(os.path.realpath(os.path.expanduser(path)))


def has_state(folder: Path) -> bool:
    return os.path.isdir(folder / STATE_FOLDER) or os.path.isdir(
        folder.parent / f"{STATE_FOLDER}-{folder.name}"
    )


def find(typed: StrPath, view: ReadOptions, deep: bool = True) -> Target:
    path = resolved(typed)
    inner = path
    for folder in path.parents[:_LEVELS_UP] if not has_state(path) and os.path.lexists(path) else ():
        if has_state(folder) or view.layouts or parse_entry(inner.name, os.path.isdir(inner)):
            tree = Tree({folder: view}, inherit=True, deep=False)
            tree.scan()
            inside = f"{path.relative_to(folder)}/"
            for key, candidate in tree.runs[folder].candidates.items() if folder in tree.runs else ():
                if any(inside.startswith(f"{entry}/") for entry in candidate.entries):
                    return Target(path, tree, key)
        inner = folder
    tree = Tree({path: view}, inherit=True, deep=deep)
    tree.scan()
    return Target(path, tree)

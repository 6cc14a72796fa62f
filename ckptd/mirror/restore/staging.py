"""Downloads saves, with their assets and pointers, into the staging folder of a run's state."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ckptd.discover.pointer_files import pointer_file_names
from ckptd.discover.side_folders import is_side_folder_beside
from ckptd.engine.reader import ProgressBar
from ckptd.errors import CkptdError, Damaged
from ckptd.events import log
from ckptd.layouts.access import create_file, set_access
from ckptd.mirror.remote.assets import leads_into_the_run
from ckptd.mirror.remote.download import download
from ckptd.mirror.remote.parallel import Progress
from ckptd.mirror.remote.records import RunMirror, is_plain_path
from ckptd.mirror.restore.access import close_new_run, restored_access
from ckptd.mirror.restore.mirrored_target import ComparedRun
from ckptd.model.access import PRIVATE, Attributes
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.files import Member, path_in
from ckptd.model.mirror import Commit, Pointer, StoredFile
from ckptd.model.structs import replace
from ckptd.names.kinds import is_folder_of_saves
from ckptd.store import documents
from ckptd.store.restoring import Move
from ckptd.verify.digest import digest_of_file


class NotRestored(Damaged):
    """The mirror's copy of a save is damaged, or was deleted meanwhile."""


def _inventory(commit: Commit) -> Iterator[tuple[str, Attributes]]:
    """Yield what the commit records of the paths inside its entries."""
    entries = tuple(f"{entry}/" for entry in commit.entries)
    for name, attributes in sorted(commit.attributes.items()):
        if f"{name}/".startswith(entries) and is_plain_path(name.removeprefix("../")):
            yield name, attributes


class Staging:
    """Fills the staging folder. Staged entries go by numbers, which no trainer's search will match."""

    def __init__(
        self, run: ComparedRun, root: Path, progress_bar: ProgressBar, beat: Callable[[], None]
    ) -> None:
        self._run, self._root, self._progress_bar, self._beat = run, root, progress_bar, beat
        self._mirror, self._path = RunMirror(run.view.place), run.snapshot.path
        self._count = 0
        self.moves: list[Move] = []

    def add_save(
        self, commit: Commit, with_assets: bool, on_disk: Iterable[Checkpoint]
    ) -> tuple[Member, ...]:
        """Download a save, and return its members as they will be in the run. Raises NotRestored.

        If a share of it is among those `on_disk`, only the rest is fetched.
        """
        if leaving := [entry for entry in commit.entries if not self._stays_inside(entry)]:
            raise NotRestored(f"its part {leaving[0]} would lie outside {self._root}")
        # The entry that a trainer would pick arrives last.
        moves = list(
            map(self._new_move, sorted(commit.entries, key=lambda entry: entry == commit.description.path))
        )
        targets = {file: self._staged(file.name, moves) for file in commit.files}
        close_new_run(self._run.state, commit)
        self._make_folders(commit, moves)
        with self._mirror.holding(commit.identifier):
            self._check_is_there(commit)
            with self._progress_bar(commit.description.path, commit.size) as show:
                linked = self._link_shares(on_disk, targets, show)
                damage = self._download(commit, {f: t for f, t in targets.items() if f not in linked}, show)
            if faults := [f"{file.name} {why}" for file, why in damage.items()]:
                self._check_is_there(commit)
                self._note_damage(commit, faults[0])
                raise NotRestored(faults[0])
            for source in (*self._final_models_after(commit), commit) if with_assets else ():
                self._add_assets(source, commit)
        self._make_links(commit, moves)
        if not linked:  # otherwise the damage may lie in a file that was not fetched
            self._note_damage(commit, None)
        self.moves += moves
        stats = {file.name: os.stat(targets[file]) for file in commit.files}
        return tuple(sorted(Member(name, s.st_size, s.st_mtime_ns, s.st_ino) for name, s in stats.items()))

    def _link_shares(
        self, on_disk: Iterable[Checkpoint], targets: Mapping[StoredFile, Path], show: Progress
    ) -> set[StoredFile]:
        """Stage the files that a share has with the right digest, and return them."""
        sizes = {file.name: file.size for save in on_disk if save.share for file in save.candidate.members}
        linked = set()
        for file in (file for file in targets if sizes.get(file.name) == file.size):
            source = path_in(self._path, file.name)
            with suppress(OSError):
                if not source.is_symlink() and digest_of_file(source, lambda _: self._beat()) == file.digest:
                    targets[file].parent.mkdir(parents=True, exist_ok=True)
                    os.link(source, targets[file])
                    linked.add(file)
                    show(file.size)
        return linked

    def _final_models_after(self, commit: Commit) -> list[Commit]:
        """Return those that followed a series' last save, newest first. Their assets are the later ones."""
        commits = self._run.view.listing.commits.values() if self._run.view.listing else ()
        later = [other for other in commits if _place_in_time(other) > _place_in_time(commit)]
        if any(other.name.series == commit.name.series for other in later):
            return []
        return sorted((other for other in later if other.name.is_final), key=lambda other: -other.written)

    def _add_assets(self, source: Commit, save: Commit) -> None:
        """Stage the assets of `source` that are neither on the disk nor staged yet."""
        staged = {move.name for move in self.moves}
        absent = (
            file for file in source.assets if file.name not in staged and self._is_wanted(file.name, save)
        )
        if not (moves := {file: self._new_move(file.name) for file in absent}):
            return
        targets = {file: self._run.state.restoring / move.staged for file, move in moves.items()}
        damage = self._download(source, targets, lambda _: None)
        for file, move in moves.items():
            if file in damage:
                log.warning(f"{file.name} is not restored, since in the mirror it {damage[file]}")
            else:
                # A save that a power cut tears is found by its digests. Nothing checks an asset.
                documents.sync_path(targets[file])
                self.moves.append(move)

    def _download(
        self, commit: Commit, targets: Mapping[StoredFile, Path], show: Progress
    ) -> dict[StoredFile, str]:
        """Fetch files with their recorded access, and return what is wrong with any in the mirror."""

        def progress(count: int) -> None:
            self._beat()
            show(count)

        access = {
            file: wanted for file in targets if (wanted := restored_access(self._path, commit, file.name))
        }
        for file, wanted in access.items():
            targets[file].parent.mkdir(parents=True, exist_ok=True)
            create_file(targets[file], wanted._replace(mode=wanted.mode | PRIVATE.mode)).close()
        damage = download(self._mirror, commit.identifier, targets, progress)
        for file, wanted in access.items():
            if file not in damage and wanted.mode & PRIVATE.mode != PRIVATE.mode:
                set_access(targets[file], wanted)
        return damage

    def add_pointers(self, pointers: Mapping[str, Pointer]) -> None:
        """Stage pointer files and symlinks. They replace only what is such a pointer already."""
        for name, pointer in self._that_stay_inside(pointers):
            is_pointer = name in pointer_file_names() or os.path.islink(path_in(self._path, name))
            move = replace(self._new_move(name), replaces=is_pointer)
            staged = self._run.state.restoring / move.staged
            if pointer.is_link:
                os.symlink(pointer.text, staged)
            else:
                text = f"{self._path}/{pointer.text}" if pointer.is_absolute else pointer.text
                documents.replace_file(staged, os.fsencode(text))
            self.moves = [*(move for move in self.moves if move.name != name), move]

    def _that_stay_inside(self, pointers: Mapping[str, Pointer]) -> Iterator[tuple[str, Pointer]]:
        for name, pointer in pointers.items():
            own = name.removeprefix("../")
            leads_down = not pointer.is_link or is_plain_path(pointer.text)
            leads_down &= own == name or (pointer.is_link and pointer.text.startswith(f"{self._path.name}/"))
            if is_plain_path(own) and "/" not in own and leads_down and self._home_of(name):
                yield name, pointer

    def _new_move(self, name: str) -> Move:
        self._count += 1
        return Move(f"entry{self._count}", name)

    def _staged(self, name: str, moves: list[Move]) -> Path:
        move = next(move for move in moves if f"{name}/".startswith(f"{move.name}/"))
        return self._run.state.restoring / (move.staged + name.removeprefix(move.name))

    def _make_folders(self, commit: Commit, moves: list[Move]) -> None:
        for name, attributes in _inventory(commit):
            if attributes.is_folder and (access := restored_access(self._path, commit, name)):
                self._staged(name, moves).mkdir(parents=True, exist_ok=True)
                set_access(self._staged(name, moves), access._replace(mode=access.mode | 0o700))

    def _make_links(self, commit: Commit, moves: list[Move]) -> None:
        """Make them last, and none below another, so that nothing is ever written through one."""
        for name, attributes in _inventory(commit):
            path = self._staged(name, moves)
            is_free = os.path.realpath(path) == str(path) and not os.path.lexists(path)
            if attributes.link and is_free and leads_into_the_run(name, attributes.link):
                os.symlink(attributes.link, path)

    def _is_wanted(self, asset: str, commit: Commit) -> bool:
        is_free = not os.path.lexists(path := path_in(self._path, asset))
        home = self._home_of(asset)
        is_inside = home is not None and os.path.realpath(path.parent) == str(path.parent)
        is_inside &= home == self._path or is_folder_of_saves(self._path.name)
        return is_free and is_inside and asset.partition("/")[0] not in commit.entries

    def _home_of(self, name: str) -> Path | None:
        """Return the run or, for a name with `../`, the folder above it if that lies in the given path."""
        if not name.startswith("../"):
            return self._path
        return self._path.parent if self._path != self._root else None

    def _stays_inside(self, name: str) -> bool:
        """Whether it lies in the run or in a side folder of it, and no symlink leads elsewhere on the way."""
        folder = path_in(self._path, name).parent
        is_beside = folder.is_relative_to(self._root) and is_side_folder_beside(self._path, folder)
        return (is_beside or self._path in (folder, folder.parent)) and os.path.realpath(folder) == str(
            folder
        )

    def _check_is_there(self, commit: Commit) -> None:
        if not self._mirror.has_commit(commit.identifier):
            raise NotRestored("it has just been deleted")

    def _note_damage(self, commit: Commit, fault: str | None) -> None:
        """Tell the writer what was found, so that it keeps another save or sends this one again."""
        with suppress(CkptdError, ValueError):
            note = self._mirror.read_note(commit.identifier) or commit.note
            if note.damage != fault:
                self._mirror.write_note(commit.identifier, replace(note, damage=fault), self._path)


def _place_in_time(commit: Commit) -> tuple[float, bool, int]:
    """Return a key for sorting. Within one tick of a coarse clock, the final model is the last."""
    return commit.written, commit.name.is_final, commit.step or 0

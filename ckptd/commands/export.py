"""`ckptd export`: chooses a checkpoint, verifies it, and writes its weights where the user says."""

import errno
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from ckptd.commands.average import choose_for_average
from ckptd.commands.export_sources import ExportSources
from ckptd.commands.one_checkpoint import judged_alone, stands_alone, with_what_its_run_knows
from ckptd.commands.verify import lone_request, verify_alone
from ckptd.discover.spelling import save_name
from ckptd.errors import CkptdError, Damaged, NoRoom, TryAgain, UsageError
from ckptd.events import log
from ckptd.export.convert import Exported, ExportRequest, export
from ckptd.history.provenance import export_metadata
from ckptd.history.untrained import DOES_NOTHING, does_nothing
from ckptd.history.wording import describe_findings, describe_suspicion
from ckptd.layouts.describe import Described, describe
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import Candidate
from ckptd.model.findings import State
from ckptd.model.structs import replace
from ckptd.names.kinds import is_tensor_file
from ckptd.resume.parts import named_part
from ckptd.resume.query import Query
from ckptd.resume.select_series import select_groups, views_of
from ckptd.resume.target import Target, locate
from ckptd.rights import rights_if_both_are_one_users
from ckptd.store.locks import OUT_OF_SPACE
from ckptd.units import format_count, format_list
from ckptd.verify.examine import examine
from ckptd.verify.executor import Executor, in_threads

_MOST_NAMED = 100


class ExportOptions(NamedTuple):
    """The flags of `ckptd export` that do not choose the checkpoint."""

    key: str | None = None
    dtype: str | None = None
    strip_prefix: str | None = None
    average: int | None = None


class _OtherChosen(Exception):
    """Verifying has shown that another checkpoint answers the query than the one that was being written."""


def export_to(target: Target, folder: Path, query: Query, options: ExportOptions) -> Path:
    """Export the checkpoint that answers the query. Return the weights file, or the index of its shards."""
    if not os.path.exists(target.path):
        if not query.mirror:
            raise UsageError(f"{target.path} does not exist")
        if save_name(target.path.name, not target.path.suffix):
            raise UsageError(f"{target.path} does not exist; `ckptd restore --step` fetches a mirror's save")
    query = replace(query, weights=True)  # no trainer goes on from it
    if options.average is not None and (_is_one_save(target) or query.across_runs):
        raise UsageError("--average takes the folder of one run")
    if query.mirror:  # before a download lands beside it
        _check_folder(folder, (), query)
    with ExitStack() as end:
        sources = ExportSources(target, query, folder, end)
        exporter = _Exporter(sources, folder, options)
        if options.average is not None:
            return exporter.write(choose_for_average(sources, options.average))
        return exporter.write_while_verifying()


class _Exporter:
    """One `ckptd export`."""

    def __init__(self, sources: ExportSources, folder: Path, options: ExportOptions) -> None:
        self._sources, self._folder, self._options = sources, folder, options
        target = self._target = sources.target
        self._query = sources.query
        self._lone = lone_request(target, only_weights=True) if _is_one_save(target) else None
        self._described: Described | None = None
        self._chosen: Checkpoint | None = None
        self._has_begun_verifying = False

    def write_while_verifying(self) -> Path:
        """Write the likely answer from the bytes that verify it. If it proves wrong, write the true one."""

        def verify(executor: Executor) -> None:
            self._has_begun_verifying = True
            self._chosen = self._choose(executor)
            if not likely or _identity(self._chosen) != _identity(likely):
                raise _OtherChosen

        absent = [path for path in (self._folder, *self._folder.parents) if not os.path.lexists(path)]
        try:
            if likely := self._likely():
                return self.write([likely], verify)
        except (_OtherChosen, CkptdError) as error:
            for folder in absent:
                with suppress(OSError):
                    folder.rmdir()
            # What went wrong before the verdict may be a sign of damage, which has a message of its own.
            if self._has_begun_verifying and not isinstance(error, _OtherChosen):
                raise
        self._described = None
        return self.write([self._chosen or self._choose(in_threads)])

    def write(self, chosen: list[Checkpoint], verify: Callable[[Executor], None] | None = None) -> Path:
        saves = [named_part(self._sources.readable(save), self._query.series) for save in chosen]
        newest, options = saves[0], self._options
        request = ExportRequest(
            newest.candidate,
            self._folder,
            options.key,
            options.dtype,
            with_pieces=options.key is None,
            metadata=export_metadata(saves),
            strip_prefix=options.strip_prefix,
            lists_left_out=True,
            averaged_with=tuple(save.candidate for save in saves[1:]),
        )
        described = self._described if newest is chosen[0] else None
        try:
            _check_folder(self._folder, [newest.candidate], self._query)
            bar = self._query.reader.progress_bar(newest.path, newest.description.export_bytes or 0)
            with bar as progress, rights_if_both_are_one_users(newest.candidate.run, self._folder):
                exported = export(request, progress, verify, described)
        except OSError as error:
            raise cannot_export(self._folder, error) from None
        # A download is named by its place in the run.
        named = [
            save if save.location is Location.MIRROR else part
            for save, part in zip(chosen, saves, strict=True)
        ]
        _report(named, exported)
        return exported.path

    def _likely(self) -> Checkpoint | None:
        """Return what will be chosen unless reading its bytes shows damage."""
        target, query = self._target, self._query
        if self._lone:
            self._described = describe(self._lone.candidate, loose=True)
            return with_what_its_run_knows(target, judged_alone(self._described))
        if query.across_runs or query.mirror:
            return None
        for group in select_groups(target, query.series, query.prober)[:1]:
            # Only the earlier saves can show that the latest is suspect.
            query.reader.probe(target.catalog.runs[group[0].run])
            return next((save for save in query.order(views_of(target, group)) if save.may_be_usable), None)
        return None

    def _choose(self, executor: Executor) -> Checkpoint:
        """Verify, and return the checkpoint to export. Raises a CkptdError if there is none."""
        reader = replace(
            self._query.reader,
            examine=lambda request, progress: examine(request, executor, progress, self._described),
        )
        if not self._lone:
            chosen = self._sources.first(reader)
            _check_not_suspect(self._target, chosen)
            return chosen
        checkpoint = verify_alone(self._lone, reader)
        _check_it_can_serve(checkpoint.full_path, checkpoint)
        if why := does_nothing(checkpoint):
            if _may_be_a_whole_run(self._target):
                raise Damaged(f"in {self._target.path}, {why}. To export it all the same, name its file")
            log.warning(f"in {self._target.path}, {why}")
        return with_what_its_run_knows(self._target, checkpoint)


def _is_one_save(target: Target) -> bool:
    """Whether it stands alone. A path that does not exist may be a run that only the mirror has."""
    return os.path.exists(target.path) and stands_alone(target)


def cannot_export(folder: Path, error: OSError) -> CkptdError:
    kind = NoRoom if error.errno in OUT_OF_SPACE else TryAgain if error.errno == errno.EIO else UsageError
    return kind(f"cannot export to {folder}: {error.filename or ''} {error.strerror}")


def _identity(checkpoint: Checkpoint) -> object:
    """Return all that an export depends on. Scores may show only once a checkpoint has its digest."""
    return checkpoint.candidate.run, checkpoint.candidate.members, export_metadata([checkpoint])


def _name(save: Checkpoint, path: Path | str) -> str:
    return f"the mirror's {save.path}" if save.location is Location.MIRROR else str(path)


def _report(saves: list[Checkpoint], exported: Exported) -> None:
    """Say which checkpoint and which weights were chosen, and what the export does not hold."""
    weights, folder, newest = exported.weights, exported.path.parent, saves[0]
    what = f"the weights `{weights.key}` ({format_count(len(weights.tensors), 'tensor')})"
    step = "" if newest.step is None else f" (step {newest.step})"
    if saves[1:]:
        log.info(f"exported the mean of {what} of {format_list([_name(save, save.path) for save in saves])}")
    else:
        log.info(f"exported {what} of {_name(newest, newest.full_path)}{step}")
    if exported.replaced_an_export:
        log.info(f"this has replaced the earlier export in {folder}")
    for names, text in (
        (exported.other_sets, "left out these other weights, which --key chooses"),
        (exported.pieces, "wrote these further weights of the save to files of their own"),
        (exported.withheld, "left out these settings, which no loader needs and which may be secret"),
        (weights.not_tensors, "left out these entries, which are not tensors"),
        (exported.replaced, f"replaced these files in {folder}, and kept any that differed as NAME.replaced"),
        (
            exported.foreign,
            f"these files in {folder} are not from this save, and a loader will use them",
        ),
    ):
        if names:
            log.warning(f"{text}: {format_list(names, _MOST_NAMED)}")
    if exported.left_out:
        log.info(f"left out the rest of the save: {format_list(exported.left_out, _MOST_NAMED)}")


def _check_not_suspect(target: Target, chosen: Checkpoint) -> None:
    if suspicion := describe_suspicion(chosen):
        raise Damaged(
            f"{chosen.full_path} is {suspicion}. To export it all the same, or an earlier save, name that "
            "save; `ckptd reject` or `ckptd accept` settles the matter"
        )
    # A save from before training is not suspect, but it is no model to publish either.
    run = target.catalog.runs.get(chosen.candidate.run)
    series = run.snapshot().series_named(chosen.candidate.name.series) if run else None
    is_accepted = series and series.annotation and DOES_NOTHING in series.annotation.accepted
    if (why := does_nothing(chosen)) and not is_accepted:
        raise Damaged(f"in {chosen.full_path}, {why}. To export it all the same, name that save")


def _may_be_a_whole_run(target: Target) -> bool:
    """Whether it is a folder and no save of a run, as when a trainer has written only its final model."""
    entries = target.runs[0].snapshot().candidates[target.key].candidate.entries if target.key else ()
    return target.path.is_dir() and target.path.name not in entries


def _check_it_can_serve(path: Path, checkpoint: Checkpoint) -> None:
    """Refuse a named checkpoint whose bytes are wrong. NaNs only get a warning."""
    if checkpoint.state is State.NONFINITE:
        log.warning(f"{path}: {describe_findings(checkpoint)}")
    elif checkpoint.state is State.UNVERIFIED:
        raise UsageError(f"cannot export {path}: it holds no tensors")
    elif checkpoint.state is not State.GOOD:
        is_passing = checkpoint.state is State.WRITING or checkpoint.is_transient
        advice = "; to export weights that are whole, name their file" if path.is_dir() else ""
        raise (TryAgain if is_passing else Damaged)(
            f"cannot export {path}: {describe_findings(checkpoint)}{advice}"
        )


def _check_folder(folder: Path, sources: Sequence[Candidate], query: Query) -> None:
    """Refuse a folder in a checkpoint, where a new file changes what its trainer loads and rotates away."""
    if folder.is_file():
        raise UsageError(f"{folder} is a file; -o takes the folder to write to")
    around = locate(
        next(path for path in (folder, *folder.parents) if path.exists()), query.options, deep=False
    )
    is_in_another = around.key and not _may_be_an_export(around.runs[0].snapshot().candidates[around.key])
    entries = [(source.run, entry) for source in sources for entry in source.entries]
    is_in_the_source = any(folder.is_relative_to(run / entry) for run, entry in entries)
    is_beside_the_source = any(
        folder == run and entry.endswith((".safetensors", ".json")) for run, entry in entries
    )
    if is_in_another or is_in_the_source or is_beside_the_source:
        raise UsageError(f"{folder} is, or lies in, a save, which ckptd never writes into; choose another -o")


def _may_be_an_export(checkpoint: Checkpoint) -> bool:
    """Whether a folder such as `RUN/best` may be written to again: it has no hold, and only safetensors."""
    files = [member.name for member in checkpoint.candidate.members if is_tensor_file(member.name)]
    is_plain = all(name.endswith(".safetensors") for name in files)
    return checkpoint.has_fixed_name and is_plain and not checkpoint.holds

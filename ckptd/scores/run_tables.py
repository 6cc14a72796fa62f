"""A run's tables of scores: the one that `scores` names, and those that its trainer writes."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ckptd.errors import UsageError
from ckptd.layouts.layout import layouts
from ckptd.model.files import Candidate
from ckptd.model.records import CheckpointInfo, Manifest
from ckptd.model.scores import LoggedSave
from ckptd.scores.logs import LogPlace
from ckptd.scores.matching import NO_ROWS, Matcher
from ckptd.scores.places import NO_SAVES, Save
from ckptd.scores.tables import read_score_log

_NOTHING = LoggedSave()


class RunTables:
    """Reads the tables again only when they or the run's steps have changed."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self.named: Path | None = None
        self.stamps: dict[Path, tuple[float, int] | None] = {}
        self.error: str | None = None
        self._read_as: object = None
        self._wants_trainer_logs = False
        self._named_rows = self._trainers_rows = NO_ROWS

    @property
    def names(self) -> frozenset[str]:
        return self._named_rows.names | self._trainers_rows.names

    @property
    def named_modified(self) -> float:
        return self._modified(self.named) if self.named else 0.0

    def locate(self, named: Path | None, manifests: Iterable[Manifest] | None) -> None:
        """Find them, and note their times and sizes in `stamps`. None stands for the last `manifests`."""
        self.named, paths = named, []
        if manifests is not None:
            readings = filter(None, (manifest.reading for manifest in manifests))
            self._wants_trainer_logs = any(result.description.log_step is not None for result in readings)
        if self._wants_trainer_logs:
            try:
                paths = [
                    path for layout in layouts() if layout.score_logs for path in layout.score_logs(self._run)
                ]
            except OSError:
                return
        self.stamps = {path: _stamp(path) for path in filter(None, [*paths, named])}

    def read(self, found: Iterable[tuple[Candidate, Manifest]]) -> None:
        """Read the rows for these checkpoints, unless neither they nor the tables have changed."""
        if not self.stamps:
            self._read_as, self.error = None, None
            self._named_rows = self._trainers_rows = NO_ROWS
            return
        wanted = _steps_and_epochs(found)
        if self._read_as == (self.stamps, wanted) and not self.error:
            return
        self._read_as, self.error, launches = (self.stamps, wanted), None, []
        for path in self.stamps:
            try:
                launch = read_score_log(path, *wanted).as_launch(self._modified(path))
                launches.append((LogPlace(str(path), "the table"), launch))
            except OSError as error:
                self.error = f"{path}: {error.strerror}"
            except UsageError as error:
                self.error = str(error)
        self._trainers_rows = Matcher(launches, NO_SAVES)
        self._named_rows = Matcher((pair for pair in launches if pair[0].path == str(self.named)), NO_SAVES)

    def lookup(
        self, description: CheckpointInfo, step: int | None, epoch: int | None, written: float
    ) -> LoggedSave:
        if not self.stamps:
            return _NOTHING
        trainers = self._trainers_rows.of(Save(written, description.log_step, None, True, is_exact=True))
        named = self._named_rows.of(Save(written, step, epoch, True, is_exact=True))
        return LoggedSave(trainers.scores | named.scores, sources={**trainers.sources, **named.sources})

    def _modified(self, path: Path) -> float:
        return stamp[0] if (stamp := self.stamps.get(path)) else 0.0


def _steps_and_epochs(found: Iterable[tuple[Candidate, Manifest]]) -> Sequence[set[int]]:
    """Return the numbers under which a table may have these checkpoints."""
    steps: set[int | None] = set()
    epochs: set[int | None] = set()
    for candidate, manifest in found:
        description = manifest.reading.description if manifest.reading else CheckpointInfo("", "")
        steps |= {candidate.name.step, candidate.name.number, description.step, description.log_step}
        epochs |= {candidate.name.epoch, candidate.name.number, description.epoch}
    return [{number for number in numbers if number is not None} for numbers in (steps, epochs)]


def _stamp(path: Path) -> tuple[float, int] | None:
    try:
        info = path.stat()
    except OSError:
        return None
    return info.st_mtime, info.st_size

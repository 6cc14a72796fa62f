"""Exports the status as Prometheus metrics. Labels name runs and never steps, to bound their number."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ckptd.model.status import Status
from ckptd.store import documents
from ckptd.units import printable

Rows = Sequence[tuple[Sequence[str], float | None]]


def _family(name: str, meaning: str, labels: Sequence[str], rows: Rows) -> Metric:
    """Return one metric with a sample for each row that has a value."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"ckptd_{name}", meaning, labels=labels)
    for values, number in rows:
        if number is not None:
            # Doubling the backslashes keeps two names apart that differ only in what is escaped.
            family.add_metric([printable(value.replace("\\", "\\\\")) for value in values], number)
    return family


def families(status: Status, file: Path | None = None) -> Iterator[Metric]:
    """Yield every metric of a status, for the given file or else for a scrape."""
    # node_exporter merges all its files and drops a repeated series, so these three name their file.
    label, value = (["file"], [str(file)]) if file else ([], [])
    for name, meaning, number in (
        ("heartbeat_timestamp_seconds", "When the daemon last reported.", status.updated),
        ("memory_bytes", "Resident memory of the daemon and its workers.", status.daemon.memory),
    ):
        yield _family(name, meaning, label, [(value, number)])
    problems = Counter(problem.code for problem in status.problems)
    counts = [([code, *value], count) for code, count in problems.items()]
    yield _family("problems", "Open problems.", ["code", *label], counts)
    for name, field, meaning in (
        ("last_scan_timestamp_seconds", "last_scan", "When the last full scan began."),
        ("size_bytes", "total", "Size of the filesystem."),
        ("free_bytes", "free", "Free space."),
        ("reserved_bytes", "reserved", "Size of the next save of each live series."),
        ("reclaimable_bytes", "reclaimable", "Size of the surplus saves."),
        ("trash_bytes", "trash_bytes", "Size of the saves in the trash."),
        ("missing_bytes", "missing", "What the thresholds still lack after pruning."),
        ("next_save_fits", "next_save_fits", "1 if the next saves fit."),
        ("full_in_seconds", "full_in_s", "Time until the volume is full at today's rate."),
        ("paused", "paused", "1 while deletion is paused."),
        ("deleted_checkpoints_total", "deleted", "Checkpoints deleted."),
        ("deleted_bytes_total", "deleted_bytes", "Bytes freed by deletion."),
    ):
        yield _family(
            f"volume_{name}", meaning, ["volume"], [([v.path], getattr(v, field)) for v in status.volumes]
        )
    states = [([run.path, state], count) for run in status.runs for state, count in run.states.items()]
    yield _family("run_checkpoints", "Checkpoints by state.", ["run", "state"], states)
    yield _family(
        "run_bytes", "Size of the run's saves.", ["run"], [([r.path], r.bytes) for r in status.runs]
    )
    for name, field, meaning in (
        ("resume_step", "resume_step", "Step of the resume point."),
        ("best_score", "best_score", "Score of the best save."),
        ("last_good_timestamp_seconds", "last_good", "When the newest good save was written."),
        ("interval_seconds", "interval_s", "Usual time between saves."),
        ("live", "live", "1 while the series is expected to save again."),
        ("suspect_step", "suspect_step", "First suspect step, while a suspicion is open."),
    ):
        rows = [
            ([run.path, series.name], getattr(series, field)) for run in status.runs for series in run.series
        ]
        yield _family(f"series_{name}", meaning, ["run", "series"], rows)
    for name, field, meaning in (
        ("current", "current", "1 if the mirror has all that it should."),
        ("listed_timestamp_seconds", "listed", "When the mirror was last listed."),
        ("resume_step", "resume_step", "Step of the mirror's resume point."),
        ("behind_steps", "behind_steps", "Steps between the mirror's resume point and the disk's."),
        ("behind_seconds", "behind_s", "Training time between the mirror's resume point and the disk's."),
        ("waiting_bytes", "waiting_bytes", "Size of the saves that are still to be uploaded."),
        ("bytes", "bytes", "Size of the saves in the mirror."),
    ):
        rows = [([run.path], getattr(run.mirror, field)) for run in status.runs if run.mirror]
        yield _family(f"mirror_{name}", meaning, ["run"], rows)


class _StatusCollector(Collector):
    """Gives the Prometheus client the metrics of the current status."""

    def __init__(self, status: Callable[[], Status | None], file: Path | None) -> None:
        self._status, self._file = status, file

    def collect(self) -> Iterator[Metric]:
        return families(status, self._file) if (status := self._status()) else iter(())


class MetricsExporter:
    """Writes the current status as metrics to a file, or serves it over HTTP."""

    def __init__(self, status: Callable[[], Status | None]) -> None:
        self._status = status

    def _registry(self, file: Path | None = None) -> CollectorRegistry:
        registry = CollectorRegistry(auto_describe=False)
        registry.register(_StatusCollector(self._status, file))
        return registry

    def write(self, path: Path) -> None:
        documents.replace_file(path, generate_latest(self._registry(path)), sync=False, mode=0o644)

    def serve(self, host: str, port: int) -> Callable[[], None]:
        """Start the HTTP server, and return a function that stops it."""
        server, _ = start_http_server(port, host, self._registry())

        def stop() -> None:
            server.shutdown()
            server.server_close()

        return stop

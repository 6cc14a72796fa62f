"""Stores that a run was retired, so that no version of ckptd takes it for a new one."""

from ckptd.layouts.names import DEFAULT_SERIES
from ckptd.model.files import Naming
from ckptd.model.findings import State
from ckptd.model.records import Manifest, Retirement, WriteOrder
from ckptd.store import documents
from ckptd.store.quarantine import RETIRED, QuarantineRecord
from ckptd.store.state import StateFolder


def read_retirement(state: StateFolder) -> Retirement | None:
    """Return the record, which is an empty one if it is damaged. Raises OSError or NewerSchema."""
    try:
        return documents.read(state.retirement, Retirement)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        return Retirement(state.retirement.stat().st_mtime, ())


def write_retirement(state: StateFolder, retirement: Retirement) -> None:
    state.create()
    # Version 0.1.0 does not know the record. A save in quarantine makes it refuse to start from scratch.
    manifest = Manifest(RETIRED, DEFAULT_SERIES, (), retirement.time, WriteOrder(0))
    placeholder = QuarantineRecord(
        manifest, None, retirement.time, RETIRED, State.INCOMPLETE, Naming.STEPPED, None, None, (), True, {}
    )
    for folder in (state.quarantine, state.quarantine / RETIRED):
        state.make_folder(folder)
    documents.replace_file(folder / "record.json", documents.encode(placeholder))
    documents.replace_file(folder / "_ergverq", b"This run was retired; see retired.json.\n")
    documents.replace_file(state.retirement, documents.encode(retirement, indent=1))

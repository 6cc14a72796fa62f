"""Stores that a run was retired, so that it is not taken for a new one."""

from ckptd.model.records import Retirement
from ckptd.store import documents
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
    documents.replace_file(state.retirement, documents.encode(retirement, indent=1))

"""The names of ckptd's own files and folders in a run."""

from pathlib import Path

STATE_FOLDER = ".ckptd"
# For a trainer that publishes everything in its run except names that start with an underscore.
UNPUBLISHED_STATE_FOLDER = "_ckptd"
# For one that publishes all that the Hub's client lets through. That client never sends its cache.
HUB_CACHE_STATE_FOLDER = ".cache/huggingface/.ckptd"
PAUSE_FILE = ".ckptd-pause"
RULES_FILE, MISNAMED_RULES_FILE = ".ckptd.yaml", ".ckptd.yml"
# Lists what an export has put in its folder, so that the next one removes those files and no others.
EXPORT_RECORD = ".ckptd-exported.json"
ARCHIVE_RECEIPT = "ckptd-archive.json"


def state_folders_of(run: Path) -> dict[str, Path]:
    """Return the places in which a run's state folder may lie, by the names that a mirror records."""
    return {
        "unpublished": run / UNPUBLISHED_STATE_FOLDER,
        "hub-cache": run / HUB_CACHE_STATE_FOLDER,
        "inside": run / STATE_FOLDER,
        "beside": run.parent / f"{STATE_FOLDER}-{run.name}",
    }

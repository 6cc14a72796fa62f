"""Writes the saves that the guest's stand-in trainer copies, since the guest has no torch."""

import sys
from pathlib import Path

from support.saves import save_file_at, save_folder_at

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for step in range(1, 61):
        save_file_at(folder / "files", step, size=1 << 18)
        save_folder_at(folder / "folders", step, size=1 << 18)
    for step in (1, 2, 3):
        save_file_at(folder / "large", step, size=1 << 22)

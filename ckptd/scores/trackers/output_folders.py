"""Says which settings of a tracker's run name the folder that it saves into.

Only keys that are known to mean that count, since others such as `resume_from` name another run's folder.
"""

import functools
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_GROUPS = (
    r"((args|init_args|cfg|config|hparams|general|paths?|io|logging|train(er|ing)?|run|exp(eriment)?|callbacks?"
    r"|(model_?)?checkpoint(s|ing|er)?|ckpt)_)*"
)
_FOLDER = r"(dir(ectory)?|folder)"
_WRITTEN = re.compile(
    rf"{_GROUPS}(model_)?(out(puts?)?|save|saving)(_(model|checkpoints?|ckpt))?(_?({_FOLDER}|path))?|ckptd_run"
)
# A script may also load from a folder that it calls so.
_LIKELY = re.compile(
    rf"{_GROUPS}((checkpoints?|ch?kpts?|run|exp(eriment)?|work|default_root)_?{_FOLDER}|dirpath)"
)
_LONGEST_KEY, _LONGEST_PATH = 100, 4096
_MOST_FOLDERS = 8


@functools.lru_cache(maxsize=4096)
def _plain(key: str) -> str:
    return re.sub(r"[/. -]", "_", key.casefold()) if len(key) <= _LONGEST_KEY else ""


@functools.lru_cache(maxsize=4096)
def may_name_the_output(key: str) -> bool:
    return bool(_WRITTEN.fullmatch(_plain(key)) or _LIKELY.fullmatch(_plain(key)))


def output_folders(settings: Iterable[tuple[str, object]], home: Path) -> tuple[str, ...]:
    """Return them as real paths. `home` holds the tracker's store, and stands for the working folder."""
    written, likely = set[str](), set[str]()
    for key, value in settings:
        if isinstance(value, str) and 0 < len(value) < _LONGEST_PATH and may_name_the_output(key):
            with suppress(ValueError):
                (written if _WRITTEN.fullmatch(_plain(key)) else likely).add(_resolved(value, home))
        if len(written) + len(likely) > _MOST_FOLDERS:
            return ()
    if not written:
        return tuple(likely) if len(likely) == 1 else ()
    below = (folder for folder in likely if any(Path(folder).is_relative_to(other) for other in written))
    return tuple(sorted({*written, *below}))


def _resolved(value: str, home: Path) -> str:
    parts = Path(value).parts
    # With `wandb.init(dir=output_dir)`, the store lies in the output folder itself.
    is_home = parts and home.parts[-len(parts) :] == parts and not os.path.isdir(home / value)
    return os.path.realpath(home if is_home else home / os.path.expanduser(value))

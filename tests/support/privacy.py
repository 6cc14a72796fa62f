"""Finds the copies of some bytes, and works out who can read them."""

import os
import stat


def files_with(folder, content):
    """The files below the folder that hold these bytes. Links are not followed."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and not path.is_symlink())
    return [path for path in paths if content in path.read_bytes()]


def can_read(path, top, group):
    """Whether a user who owns nothing, and is in `group` alone, gets from `top` down to the file's bytes."""

    def has(step, bit):
        info = step.stat()
        return info.st_mode & (bit << 3 if info.st_gid == group else bit)

    folders = [folder for folder in path.parents if top in folder.parents]
    return bool(has(path, 0o4)) and all(has(folder, 0o1) for folder in folders)


def tree_of(root):
    """By path, the mode and the bytes or link text of everything but ckptd's own state."""
    found = {}
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith((".ckptd", "_ckptd"))]
        for path in (type(root)(folder, name) for name in (*folders, *files)):
            content = os.readlink(path) if path.is_symlink() else None if path.is_dir() else path.read_bytes()
            found[str(path.relative_to(root))] = stat.filemode(path.lstat().st_mode), content
    return found

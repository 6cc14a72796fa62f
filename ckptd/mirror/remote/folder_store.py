"""A folder as a mirror. It must exist, so that an absent mount cannot pass for an empty mirror."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptd.errors import MirrorUnreachable
from ckptd.layouts.access import create_file
from ckptd.mirror.remote.stores import AccessRefused, MirrorFull, StoredObject
from ckptd.model.access import PUBLIC, Access
from ckptd.store import documents
from ckptd.store.files import remove_tree
from ckptd.store.locks import OUT_OF_SPACE
from ckptd.verify.page_cache import WriteBehind

_PIECE_BYTES = 1 << 20


class FolderStore:
    """A `Store` whose keys are paths below a folder."""

    def __init__(self, root: str) -> None:
        self._root = Path(root)

    def children(self, folder: str) -> tuple[dict[str, StoredObject], list[str]]:
        objects, folders = {}, []
        with suppress(FileNotFoundError), self._reaching(may_be_absent=True):
            for name in os.listdir(self._root / folder):
                with suppress(FileNotFoundError):
                    info = _stat(self._root / folder / name)
                    if stat.S_ISDIR(info.st_mode):
                        folders.append(name)
                    elif stat.S_ISREG(info.st_mode):
                        version = f"{info.st_mtime_ns}-{info.st_ino}-{info.st_size}"
                        objects[name] = StoredObject(info.st_size, info.st_mtime, version)
        return objects, folders

    def walk(self, folder: str) -> dict[str, StoredObject]:
        objects, folders = self.children(folder)
        for name in folders:
            objects |= {f"{name}/{path}": stored for path, stored in self.walk(f"{folder}/{name}").items()}
        return objects

    def read(self, key: str) -> bytes:
        with self._reaching(may_be_absent=True):
            try:
                return (self._root / key).read_bytes()
            except FileNotFoundError:
                # An NFS client remembers that a name was absent until its folder is opened again.
                os.close(os.open((self._root / key).parent, os.O_RDONLY))
                return (self._root / key).read_bytes()

    def read_range(self, key: str, start: int, end: int) -> Iterator[memoryview]:
        with self._reaching(may_be_absent=True), (self._root / key).open("rb", buffering=0) as file:
            while start < end and (piece := os.pread(file.fileno(), min(_PIECE_BYTES, end - start), start)):
                start += len(piece)
                yield memoryview(piece)

    def write(self, key: str, content: bytes, access: Access = PUBLIC) -> None:
        if not access.is_public:
            self._write_pieces(key, iter([content]), access)
            return
        with self._reaching():
            documents.replace_file(self._with_parents(key), content)

    def create(self, key: str, content: bytes) -> bool:
        with self._reaching():
            path = self._with_parents(key)
            try:
                with path.open("xb") as file:
                    file.write(content)
            except FileExistsError:
                return False
            except OSError:  # a full disk would leave it empty
                path.unlink(missing_ok=True)
                raise
            documents.sync_path(path)
            documents.sync_path(path.parent)
        return True

    def write_stream(
        self, key: str, pieces: Iterator[bytes], size: int, memory: int, access: Access = PUBLIC
    ) -> None:
        self._write_pieces(key, pieces, access)

    def _write_pieces(self, key: str, pieces: Iterator[bytes], access: Access) -> None:
        with self._reaching():
            path = self._with_parents(key)
            temporary = path.with_name(f"{documents.TEMPORARY_PREFIX}{os.urandom(8).hex()}")
            try:
                with create_file(temporary, access) as file:
                    behind = WriteBehind(file)
                    for piece in pieces:
                        behind.write(piece)
                    behind.sync()
                os.replace(temporary, path)
            finally:
                temporary.unlink(missing_ok=True)
            documents.sync_path(path.parent)

    def copy(self, source: str, key: str) -> None:
        """Do nothing. A link would share the damage of either file, and a filesystem checks no bytes."""

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError), self._reaching(may_be_absent=True):
            (self._root / key).unlink()
            documents.sync_path((self._root / key).parent)

    def delete_below(self, folder: str) -> None:
        with self._reaching():
            remove_tree(self._root / folder)

    def _with_parents(self, key: str) -> Path:
        """Make the folders between the root and the key, and return its path."""
        folder = self._root
        for name in key.split("/")[:-1]:
            folder /= name
            with suppress(FileExistsError):
                os.mkdir(folder)
                documents.sync_path(folder.parent)
        return self._root / key

    @contextmanager
    def _reaching(self, may_be_absent: bool = False) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, FileNotFoundError | NotADirectoryError) and not os.path.isdir(self._root):
                raise MirrorUnreachable(
                    f"{self._root} does not exist; check its name and mount, or create it if it is new"
                ) from None
            if may_be_absent and isinstance(error, FileNotFoundError):
                raise
            kind = MirrorFull if error.errno in OUT_OF_SPACE else MirrorUnreachable
            kind = AccessRefused if isinstance(error, PermissionError) else kind
            raise kind(f"{error.filename or self._root}: {error.strerror}") from None


def _stat(path: Path) -> os.stat_result:
    """Follow a symlink, as uploads do. A broken one may lead to saves on a mount that is absent."""
    if path.is_symlink() and not path.exists():
        raise MirrorUnreachable(f"{path} links to {os.path.realpath(path)}, which is missing")
    return os.stat(path)

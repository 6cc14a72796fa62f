"""S3, GCS or Azure as a mirror, through obstore."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, unquote

from obstore import exceptions
from obstore.store import AzureStore, GCSStore, S3Store

from ckptd.mirror.remote import aws
from ckptd.mirror.remote.bucket_errors import (
    is_about_an_odd_key,
    is_no_such_key,
    may_be_about_the_crc,
    mirror_error,
)
from ckptd.mirror.remote.bucket_settings import bucket_settings, without_misread_variables
from ckptd.mirror.remote.stores import SendAgain, StoredObject, part_size
from ckptd.model.access import PUBLIC, Access

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutMode

_STORES = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}
_TIMEOUTS = {"connect_timeout": "5s", "timeout": "10m"}
_RETRIES = {
    "max_retries": 6,
    "retry_timeout": timedelta(seconds=20),
    "backoff": {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=3), "base": 3},
}
# The time for retries includes the first attempt, which is long for a part on a slow link. It stays below
# the five minutes for which the credentials of a request are sure to last.
_PART_RETRY_TIME = timedelta(minutes=4)
# Larger pieces are joined in fresh memory, whose page faults cost more than the extra calls do.
_PIECE_BYTES = 128 << 10
# What a store refuses or changes in a key, and a `%` that would read as an escape.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\\\ud800-\udfff\ufffe\uffff]|%(?=[\dA-Fa-f]{2})|\.(?=/|\Z)")


class _Clients(NamedTuple):
    """One client for small requests, and one for the files of saves."""

    asking: S3Store
    sending: S3Store


class BucketStore:
    """A `Store` whose keys lie below a URL."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._scheme, _, rest = url.partition("://")
        self._bucket, _, self._prefix = rest.partition("/")
        self.keeps_versions = False  # known once something has been written
        with self._reaching(), without_misread_variables():
            self._settings = bucket_settings(self._scheme, self._bucket)
            self._plain = self._clients(with_crc=False)
            # The store checks the CRC, and Amazon takes nothing without one under Object Lock.
            self._writing = self._clients(with_crc=True) if self._scheme == "s3" else self._plain
        self._asking = self._plain.asking

    def _clients(self, with_crc: bool) -> _Clients:
        def client(config: dict[str, str], options: dict[str, str], retries: dict[str, Any]) -> S3Store:
            kind: Any = _STORES[self._scheme]
            store: S3Store = kind(
                self._bucket,
                config=self._settings.config | config,
                client_options=self._settings.client_options | _TIMEOUTS | options,
                retry_config=_RETRIES | retries,
                credential_provider=self._settings.credential_provider,
            )
            return store

        crc = {"checksum_algorithm": "CRC64NVME"} if with_crc else {}
        # Signing a part costs both sides far more than its CRC does.
        unsigned = {"unsigned_payload": "true"} if with_crc else {}
        return _Clients(
            asking=client(crc, {"read_timeout": "15s"}, {}),
            # The time to the first byte of an answer includes sending the request, which is long for a part.
            sending=client(crc | unsigned, {}, {"retry_timeout": _PART_RETRY_TIME}),
        )

    def children(self, folder: str) -> tuple[dict[str, StoredObject], list[str]]:
        with self._reaching():
            by_path, paths = self._list_folder(self._path(folder))
        objects = {self._below(folder, path): stored for path, stored in by_path.items()}
        folders = [self._below(folder, path) for path in paths]
        return {name: stored for name, stored in objects.items() if name}, list(filter(None, folders))

    def _list_folder(self, path: str) -> tuple[dict[str, StoredObject], list[str]]:
        try:
            found = self._asking.list_with_delimiter(path or None)
        except exceptions.BaseError as error:
            if not (self._scheme == "s3" and is_about_an_odd_key(error)):
                raise
            proxy = self._settings.client_options.get("proxy_url")
            objects, folders = aws.list_folder(
                self._bucket, path and f"{path}/", self._settings.config, proxy
            )
            # ckptd escapes such characters, so these folders are another program's.
            return objects, [folder for folder in folders if not re.search(r"[\x00-\x1f\x7f]", folder)]
        return {meta["path"]: _stored(meta) for meta in found["objects"]}, list(found["common_prefixes"])

    def walk(self, folder: str) -> dict[str, StoredObject]:
        with self._reaching():
            pages = self._asking.list(self._path(folder), chunk_size=1000)
            return {self._below(folder, listed["path"]): _stored(listed) for page in pages for listed in page}

    def read(self, key: str) -> bytes:
        with self._reaching(may_be_absent=True):
            return bytes(self._asking.get(self._path(key)).bytes())

    def read_range(self, key: str, start: int, end: int) -> Iterator[memoryview]:
        with self._reaching(may_be_absent=True):
            answer = self._asking.get(self._path(key), options={"range": (start, end)})
            yield from (memoryview(piece) for piece in answer.stream(_PIECE_BYTES))

    def write(self, key: str, content: bytes, access: Access = PUBLIC) -> None:
        with self._reaching():
            self._put(key, content, "overwrite")

    def create(self, key: str, content: bytes) -> bool:
        with self._reaching():
            try:
                self._put(key, content, "create")
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return False
            except exceptions.BaseError as error:
                if not re.search(r"status code: 501|NotImplemented", str(error)):
                    raise
                self.write(key, content)
        return True

    def _put(self, key: str, content: bytes, mode: "PutMode") -> None:
        path, clients = self._path(key), self._writing
        try:
            answer = clients.asking.put(path, content, mode=mode, use_multipart=False)
        except exceptions.BaseError as error:
            if clients is self._plain or not may_be_about_the_crc(error):
                raise
            answer = self._plain.asking.put(path, content, mode=mode, use_multipart=False)
            self._writing = self._plain
        # GCS gives every object a version, whether or not it keeps the old ones.
        self.keeps_versions = self._scheme != "gs" and answer["version"] not in (None, "null")

    def write_stream(
        self, key: str, pieces: Iterator[bytes], size: int, memory: int, access: Access = PUBLIC
    ) -> None:
        part, client = part_size(size), self._writing.sending
        with self._reaching():
            try:
                if size <= part:
                    client.put(self._path(key), b"".join(pieces), use_multipart=False)
                else:
                    client.put(
                        self._path(key), pieces, chunk_size=part, max_concurrency=max(1, memory // part)
                    )
            except exceptions.BaseError as error:
                if client is self._plain.sending or not may_be_about_the_crc(error):
                    raise
                self._writing = self._plain
                raise SendAgain(f"{self._url} does not take a CRC") from None

    def copy(self, source: str, key: str) -> None:
        # Azure may answer while its copy is still under way, and GCS has no server to test this on.
        if self._scheme == "s3":
            with self._reaching():
                self._plain.asking.copy(self._path(source), self._path(key))

    def delete(self, key: str) -> None:
        with self._reaching(), suppress(FileNotFoundError):
            try:
                self._asking.delete(self._path(key))
            except exceptions.GenericError as error:
                if "NoSuchKey" not in str(error):  # as Garage answers
                    raise

    def delete_below(self, folder: str) -> None:
        if paths := [self._path(f"{folder}/{name}") for name in self.walk(folder)]:
            with self._reaching():
                self._asking.delete(paths)

    def _path(self, key: str) -> str:
        def escaped(match: re.Match[str]) -> str:
            return "%2E" if match[0] == "." else quote(os.fsencode(match[0]), safe="")

        return _UNSAFE.sub(escaped, "/".join(filter(None, (self._prefix, key))))

    def _below(self, folder: str, path: str) -> str:
        return unquote(path.removeprefix(self._path(folder)).strip("/"), errors="surrogateescape")

    @contextmanager
    def _reaching(self, may_be_absent: bool = False) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError, ValueError, NotImplementedError) as error:
            if may_be_absent and is_no_such_key(error, self._bucket):
                raise FileNotFoundError from None
            raise mirror_error(self._url, error) from None
        except BaseException as error:
            # A panic in obstore's Rust code is no Exception, and its class cannot be imported.
            if type(error).__name__ != "PanicException":
                raise
            raise mirror_error(self._url, ValueError(f"a setting cannot be used: {error}")) from None


def _stored(meta: "ObjectMeta") -> StoredObject:
    modified = meta["last_modified"].timestamp()
    return StoredObject(meta["size"], modified, f"{meta['e_tag']}-{modified}")

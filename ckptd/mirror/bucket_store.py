"""S3, GCS or Azure as a mirror, through obstore. Credentials and endpoints come from the environment."""

import html
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from obstore import exceptions
from obstore.store import AzureStore, GCSStore, S3Store

from ckptd.errors import MirrorUnreachable
from ckptd.mirror.stores import SendAgain, StoredObject, part_size
from ckptd.model.access import PUBLIC, Access

if TYPE_CHECKING:
    from obstore import ObjectMeta

_STORES = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_RETRIES = {
    "max_retries": 6,
    "retry_timeout": timedelta(seconds=20),
    "backoff": {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=3), "base": 3},
}
# Larger pieces are joined in fresh memory, whose page faults cost more than the extra calls do.
_PIECE_BYTES = 128 << 10
# What a store refuses or changes in a key, and a `%` that would read as an escape.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\\\ud800-\udfff\ufffe\uffff]|%(?=[\dA-Fa-f]{2})|\.(?=/|\Z)")
_SECRET_NAME = re.compile(r"(AWS|AZURE|GOOGLE)_\w*(KEY|SECRET|TOKEN|KEY_ID)")


class BucketStore:
    """A `Store` whose keys lie below a URL."""

    def __init__(self, url: str) -> None:
        self._url = url
        scheme, _, rest = url.partition("://")
        bucket, _, self._prefix = rest.partition("/")
        endpoints = (os.environ.get(name, "") for name in _ENDPOINTS.get(scheme, ()))
        client: dict[str, Any] = {"connect_timeout": "5s", "timeout": "10m"}
        if any(endpoint.lower().startswith("http://") for endpoint in endpoints):
            client["allow_http"] = True
        kind: Any = _STORES[scheme]
        with self._reaching():
            options = {"retry_config": _RETRIES, **(_profile_options() if scheme == "s3" else {})}
            # The time to the first byte of an answer includes sending the request, which is long for a part.
            self._sending: S3Store = kind(bucket, client_options=client, **options)
            # A CRC lets the store check each part, and costs both sides far less than signing it does.
            crc = {"unsigned_payload": True, "checksum_algorithm": "CRC64NVME"}
            self._sending_with_crc: S3Store | None = (
                kind(bucket, client_options=client, **options, **crc) if scheme == "s3" else None
            )
            self._asking: S3Store = kind(bucket, client_options=client | {"read_timeout": "15s"}, **options)

    def children(self, folder: str) -> tuple[dict[str, StoredObject], list[str]]:
        with self._reaching():
            found = self._asking.list_with_delimiter(self._path(folder) or None)
        objects = {self._below(folder, each["path"]): _stored(each) for each in found["objects"]}
        folders = [self._below(folder, path) for path in found["common_prefixes"]]
        return {name: each for name, each in objects.items() if name}, list(filter(None, folders))

    def walk(self, folder: str) -> dict[str, StoredObject]:
        with self._reaching():
            pages = self._asking.list(self._path(folder), chunk_size=1000)
            return {self._below(folder, each["path"]): _stored(each) for page in pages for each in page}

    def read(self, key: str) -> bytes:
        with self._reaching(may_be_absent=True):
            return bytes(self._asking.get(self._path(key)).bytes())

    def read_range(self, key: str, start: int, end: int) -> Iterator[memoryview]:
        with self._reaching(may_be_absent=True):
            answer = self._asking.get(self._path(key), options={"range": (start, end)})
            yield from (memoryview(piece) for piece in answer.stream(_PIECE_BYTES))

    def write(self, key: str, content: bytes) -> None:
        with self._reaching():
            self._asking.put(self._path(key), content, use_multipart=False)

    def create(self, key: str, content: bytes) -> bool:
        with self._reaching():
            try:
                self._asking.put(self._path(key), content, mode="create")
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return False
            except exceptions.BaseError as error:
                if not re.search(r"status code: 501|NotImplemented", str(error)):
                    raise
                self.write(key, content)
        return True

    def write_stream(
        self, key: str, pieces: Iterator[bytes], size: int, memory: int, access: Access = PUBLIC
    ) -> None:
        part, client = part_size(size), self._sending_with_crc or self._sending
        with self._reaching():
            try:
                if size <= part:
                    client.put(self._path(key), b"".join(pieces), use_multipart=False)
                else:
                    client.put(
                        self._path(key), pieces, chunk_size=part, max_concurrency=max(1, memory // part)
                    )
            except exceptions.BaseError as error:
                if client is self._sending or not re.search(r"status code: (400|501)", str(error)):
                    raise
                self._sending_with_crc = None
                raise SendAgain(f"{self._url} does not take a CRC") from None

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
            if may_be_absent and isinstance(error, FileNotFoundError):
                raise FileNotFoundError from None
            raise MirrorUnreachable(f"{self._url}: {describe_error(str(error))}") from None


def describe_error(text: str) -> str:
    """Return the gist of obstore's message, without the signed queries and keys that it may repeat."""
    text = text.partition("\n\nDebug source")[0]
    if status := re.search(r"status code: (\d+[^:]*)", text):
        said = (re.search(rf"<{tag}>([^<\n]+)", text) for tag in ("Code", "Message"))
        text = ": ".join([status[1], *(html.unescape(each[1]) for each in said if each)])
    else:
        text = re.sub(r"\?\S*|(?<=://)[^/\s]*@|, max_retries: \d+, retry_timeout: \w+", "", text)
    for name, secret in os.environ.items():
        if _SECRET_NAME.fullmatch(name) and len(secret) >= 8:
            text = text.replace(secret, f"${name}")
    return " ".join(text.split())


def _stored(meta: "ObjectMeta") -> StoredObject:
    modified = meta["last_modified"].timestamp()
    return StoredObject(meta["size"], modified, f"{meta['e_tag']}-{modified}")


def _profile_options() -> dict[str, Any]:
    """Return the options that use an AWS profile, if one is meant. obstore reads none by itself."""
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        return {}
    file = os.environ.get("AWS_SHARED_CREDENTIALS_FILE") or os.path.expanduser("~/.aws/credentials")
    if not (os.environ.get("AWS_PROFILE") or os.path.isfile(file)):
        return {}
    if not find_spec("boto3"):
        if os.environ.get("AWS_PROFILE"):
            raise ValueError("AWS_PROFILE needs boto3; install it, or set AWS_ACCESS_KEY_ID")
        return {}
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        return {"credential_provider": Boto3CredentialProvider(ttl=timedelta(minutes=10))}
    except Exception as error:  # botocore's errors have no base that can be named without importing it
        raise ValueError(f"the AWS profile cannot be used: {error}") from None

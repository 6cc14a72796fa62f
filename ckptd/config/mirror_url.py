"""Checks the address of a mirror, and gives it one spelling."""

import os
import re

SCHEMES = ("s3", "gs", "az")
_URL = re.compile(r"([A-Za-z][A-Za-z\d+.-]*)://(.*)", re.DOTALL)
_FORMS = "s3://bucket/path, gs://bucket/path, az://container/path or a folder"


def parse_mirror_url(value: object) -> str:
    """Return a URL without a last slash, or a folder's absolute path. Raises ValueError.

    No message repeats the value, since a wrong one may hold a secret.
    """
    if not isinstance(value, str | os.PathLike) or not (text := os.fsdecode(value).strip()):
        raise ValueError(f"must be {_FORMS}")
    if not (match := _URL.fullmatch(text)):
        if text.lower().partition(":")[0] in SCHEMES and ":" in text:
            raise ValueError(f"must be {_FORMS}")
        return os.path.abspath(os.path.expanduser(text))
    scheme, rest = match[1].lower(), match[2]
    if scheme == "file" and rest.startswith("/"):
        return os.path.abspath(rest)
    if "?" in rest or re.match(r"[^/]*[:@]", rest):
        raise ValueError("must hold no secret, host or query; those go in variables such as AWS_ENDPOINT_URL")
    bucket, *parts = rest.split("/")
    if scheme not in SCHEMES or not re.fullmatch(r"\w[\w.-]*", bucket, re.ASCII) or {".", ".."} & {*parts}:
        raise ValueError(f"must be {_FORMS}")
    return "/".join([f"{scheme}://{bucket}", *filter(None, parts)])


def is_folder(url: str) -> bool:
    return url.startswith("/")

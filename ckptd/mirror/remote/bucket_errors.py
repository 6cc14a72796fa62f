"""Turns what obstore raises into ckptd's errors, with messages that hold no secret."""

import html
import os
import re

from ckptd.errors import MirrorUnreachable
from ckptd.mirror.remote.stores import AccessRefused, MirrorFull

_SECRET_NAME = re.compile(r"(AWS|AZURE|GOOGLE)_\w*(KEY|SECRET|TOKEN|KEY_ID|CONNECTION_STRING)")
_NO_SUCH_KEY = re.compile(r"<Code>(NoSuchKey|BlobNotFound)</Code>")
_FULL = re.compile(r"status code: 507|<Code>\w*(Quota|StorageFull)\w*</Code>")
_REFUSED = re.compile(r"status code: 403|<Code>Blob(Archived|BeingRehydrated)</Code>")
# obstore names the cause of a failed connection only in its debug text.
_CAUSE = re.compile(r'InvalidCertificate\(\s*\w+|(?:message|error): "([^"\n]+)"')
_ODD_KEY = "Encountered object with invalid path"


def is_no_such_key(error: BaseException, bucket: str) -> bool:
    """Whether the store itself says that this bucket lacks the key. Any web server can answer 404."""
    named = re.search(r"<BucketName>([^<]+)</BucketName>", str(error))
    return bool(_NO_SUCH_KEY.search(str(error))) and (not named or named[1] == bucket)


def is_about_an_odd_key(error: BaseException) -> bool:
    """Whether a listing has failed because obstore cannot represent one key, such as `a//b`."""
    return _ODD_KEY in str(error)


def may_be_about_the_crc(error: BaseException) -> bool:
    return bool(re.search(r"status code: (400|501)", str(error))) and not _FULL.search(str(error))


def mirror_error(url: str, error: BaseException) -> MirrorUnreachable:
    text = str(error)
    kind = MirrorFull if _FULL.search(text) else AccessRefused if _REFUSED.search(text) else MirrorUnreachable
    advice = "; rename that object, or use a URL of the mirror's own" if is_about_an_odd_key(error) else ""
    return kind(f"{url}: {describe_error(text)}{advice}")


def describe_error(text: str) -> str:
    """Return the gist of obstore's message, without the signed queries and keys that it may repeat."""
    text, _, details = text.partition("\n\nDebug source")
    if status := re.search(r"status code: (\d+[^:]*)", text):
        said = (re.search(rf"<{tag}>([^<\n]+)", text) for tag in ("Code", "Message"))
        text = ": ".join([status[1], *(html.unescape(match[1]) for match in said if match)])
    else:
        if cause := _CAUSE.search(details):
            text += f": {cause[1] or _describe_certificate(cause[0])}"
        text = re.sub(r"\?\S*|(?<=://)[^/\s]*@|, max_retries: \d+, retry_timeout: \w+", "", text)
    for name, value in os.environ.items():
        if _SECRET_NAME.fullmatch(name) and len(secret := value.strip()) >= 8:
            text = text.replace(secret, f"${name}")
    return " ".join(text.split())


def _describe_certificate(cause: str) -> str:
    reason = cause.partition("(")[2].strip()
    return f"its certificate is not trusted ({reason}); name its authority in AWS_CA_BUNDLE or SSL_CERT_FILE"

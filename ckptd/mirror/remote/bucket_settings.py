"""Finds the endpoint and the credentials of a bucket where its cloud's own tools would find them."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC
from pathlib import Path
from typing import Any

from msgspec import Struct

from ckptd.mirror.remote import aws

_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
# By obstore's name for a setting, the variables that give it. The first that is set counts.
_VARIABLES: dict[str, dict[str, tuple[str, ...]]] = {
    "s3": {
        "access_key_id": ("AWS_ACCESS_KEY_ID",),
        "secret_access_key": ("AWS_SECRET_ACCESS_KEY",),
        "session_token": ("AWS_SESSION_TOKEN", "AWS_TOKEN"),
        "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
        "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    },
    "gs": {"base_url": ("GOOGLE_BASE_URL",), "bearer_token": ("GOOGLE_BEARER_TOKEN",)},
    "az": {
        "account_name": ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"),
        "account_key": (
            "AZURE_STORAGE_ACCOUNT_KEY",
            "AZURE_STORAGE_ACCESS_KEY",
            "AZURE_STORAGE_MASTER_KEY",
            "AZURE_STORAGE_KEY",
        ),
        "sas_key": ("AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_SAS_TOKEN"),
        "token": ("AZURE_STORAGE_TOKEN",),
        "endpoint": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
    },
}
_PROXY_OPTIONS = ("proxy_url", "proxy_excludes", "proxy_ca_certificate")
_ENDPOINT = re.compile(r"https?://(\w[\w.-]*|\[[\da-f:.]+\])(:\d{1,5})?(/[\w.~%/-]*)?", re.ASCII | re.I)
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class BucketSettings(Struct):
    """What obstore's clients are made from."""

    config: dict[str, str] = {}
    client_options: dict[str, Any] = {}
    credential_provider: Callable[[], Any] | None = None


def bucket_settings(scheme: str, bucket: str) -> BucketSettings:
    """Raises ValueError for a setting that cannot work. No message repeats a value."""
    settings = BucketSettings()
    for setting, names in _VARIABLES[scheme].items():
        if name := next(filter(_variable, names), None):
            settings.config[setting] = _checked(setting, _variable(name), name)
    for option in _PROXY_OPTIONS:
        if value := _variable(_PREFIXES[scheme] + option.upper()):
            settings.client_options[option] = value
    if scheme == "s3":
        _add_aws_profile(settings, bucket)
    elif scheme == "az":
        _add_connection_string(settings)
    else:
        settings.credential_provider = _google_credentials()
    endpoint = settings.config.get("endpoint") or settings.config.get("base_url", "")
    if endpoint.lower().startswith("http://"):
        settings.client_options["allow_http"] = True
    return settings


@contextmanager
def without_misread_variables() -> Iterator[None]:
    """Hide the variables that obstore would take for settings, though they are none, while it reads them."""
    prefixes = tuple(_PREFIXES.values())
    names = [name for name in os.environ if name.startswith(prefixes) and not _variable(name)]
    # Pipelines put the name of an account there, and obstore expects the path of a key file.
    if "SERVICE_ACCOUNT" in os.environ and not os.path.isfile(os.environ["SERVICE_ACCOUNT"]):
        names.append("SERVICE_ACCOUNT")
    hidden = {name: os.environ.pop(name, "") for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _variable(name: str) -> str:
    """Return its value without the newline that a secret file often ends in."""
    return os.environ.get(name, "").strip()


def _checked(setting: str, value: str, source: str) -> str:
    """Return the value if a request can be made with it. obstore would panic at any other."""
    if setting in ("endpoint", "base_url") and not _ENDPOINT.fullmatch(value):
        raise ValueError(f"{source} must be a URL such as https://host or http://host:9000")
    if setting in ("region", "account_name") and not re.fullmatch(r"[\w.:-]+", value, re.ASCII):
        raise ValueError(f"{source} must be one name, without spaces or quotes")
    if not (value.isascii() and value.isprintable()) and setting != "secret_access_key":
        raise ValueError(f"{source} has a line break or another character that a request cannot carry")
    return value


def _add_aws_profile(settings: BucketSettings, bucket: str) -> None:
    """Fill in what the variables leave open, as the AWS command line does."""
    config = settings.config
    profile = aws.read_profile(with_credentials="access_key_id" not in config)
    settings.credential_provider = profile.credential_provider
    if profile.region and "region" not in config:
        config["region"] = _checked("region", profile.region, "the AWS profile's region")
    if profile.endpoint and "endpoint" not in config:
        config["endpoint"] = _checked("endpoint", profile.endpoint, "the AWS profile's endpoint_url")
        if profile.has_bucket_in_host:
            config["endpoint"] = config["endpoint"].replace("://", f"://{bucket}.", 1)
            config["virtual_hosted_style_request"] = "true"
    if "endpoint" in config:
        config["aws_endpoint_url_s3"] = config["endpoint"]  # or obstore would prefer the variable as it is
    if bundle := profile.ca_bundle:
        try:
            settings.client_options["root_certificate"] = Path(bundle).read_bytes()
        except OSError as error:
            raise ValueError(f"the CA bundle {bundle} cannot be read: {error.strerror}") from None
    if not ("access_key_id" in config or settings.credential_provider or aws.may_have_a_role()):
        raise ValueError("there are no credentials; set AWS_ACCESS_KEY_ID and its secret, or AWS_PROFILE")


def _add_connection_string(settings: BucketSettings) -> None:
    """Take the account from Azure's connection string, unless a variable names another."""
    source = "AZURE_STORAGE_CONNECTION_STRING"
    if not _variable(source):
        return
    pairs = (part.partition("=") for part in _variable(source).split(";"))
    parts = {name.strip().lower(): value.strip() for name, _, value in pairs}
    account, endpoint = parts.get("accountname"), parts.get("blobendpoint")
    if not (account or endpoint):
        raise ValueError(f"{source} has neither an AccountName nor a BlobEndpoint")
    if not endpoint:
        protocol = parts.get("defaultendpointsprotocol", "https")
        endpoint = f"{protocol}://{account}.blob.{parts.get('endpointsuffix', 'core.windows.net')}"
    account = account or re.split(r"[.:/]", endpoint.partition("://")[2])[0]
    if settings.config.get("account_name", account) != account:
        return
    found = {"endpoint": endpoint, "account_name": account}
    if not settings.config.keys() & {"account_key", "sas_key", "token"}:
        found["account_key"] = parts.get("accountkey", "")
        found["sas_key"] = parts.get("sharedaccesssignature", "")
    for setting, value in found.items():
        if value and setting not in settings.config:
            settings.config[setting] = _checked(setting, value, f"the {setting} in {source}")


def _google_credentials() -> Callable[[], Any] | None:
    """Return a provider for default credentials of a kind that obstore does not know, or else None."""
    given = ("BEARER_TOKEN", "SERVICE_ACCOUNT", "SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT_KEY")
    if any(_variable(f"GOOGLE_{name}") for name in given):
        return None
    usual = os.path.expanduser("~/.config/gcloud/application_default_credentials.json")
    file, kind = _variable("GOOGLE_APPLICATION_CREDENTIALS") or usual, None
    with suppress(OSError, ValueError, KeyError, TypeError):  # obstore says what is wrong with such a file
        kind = json.loads(Path(file).read_bytes())["type"]
    if kind in (None, "service_account", "authorized_user"):
        return None
    try:
        import google.auth.credentials
        from google.auth.transport.requests import Request
    except ImportError:
        needed = "the packages google-auth and requests in ckptd's environment"
        raise ValueError(f"the {kind} credentials in {file} need {needed}") from None
    try:
        # Given a scope at once, it would also look up the project, which takes another permission.
        credentials = google.auth.default()[0]
        credentials = google.auth.credentials.with_scopes_if_required(credentials, [_GOOGLE_SCOPE])
    except google.auth.exceptions.GoogleAuthError as error:
        raise ValueError(f"the credentials in {file} cannot be used: {error}") from None

    def provide() -> dict[str, Any]:
        credentials.refresh(Request())
        expiry = credentials.expiry and credentials.expiry.replace(tzinfo=UTC)
        return {"token": credentials.token, "expires_at": expiry}

    return provide

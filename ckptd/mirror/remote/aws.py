"""What obstore cannot do on S3, done through botocore: reading profiles, and listing odd keys."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from ckptd.mirror.remote.stores import StoredObject

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_METADATA_ENDPOINT",
    "AWS_SKIP_SIGNATURE",
)
# botocore renews credentials that have less than this left.
_CREDENTIALS_LAST = timedelta(minutes=10)


class Profile(NamedTuple):
    """What the AWS profile in use says about S3."""

    ca_bundle: str | None
    region: str | None = None
    endpoint: str | None = None
    has_bucket_in_host: bool = False
    credential_provider: Callable[[], dict[str, Any]] | None = None


def read_profile(with_credentials: bool) -> Profile:
    """Read the profile that AWS_PROFILE names, or the default one. Raises ValueError."""
    bundle = os.environ.get("AWS_CA_BUNDLE")
    files = (os.path.expanduser(os.environ.get(name) or usual) for name, usual in _FILES.items())
    if not (any(map(os.path.isfile, files)) or (with_credentials and os.environ.get("AWS_PROFILE"))):
        return Profile(bundle)
    # Imported here, since it is slow to load and most jobs have no profile.
    import botocore.session

    with _as_value_error("the AWS profile cannot be used"):
        session = botocore.session.Session()
        has_own_keys = not with_credentials
        if has_own_keys and session.profile and session.profile not in session.available_profiles:
            return Profile(bundle)  # a job has inherited the name, and brings its own keys
        values = session.get_scoped_config()
        bundle = bundle or values.get("ca_bundle")
        return Profile(
            ca_bundle=bundle and os.path.expanduser(bundle),
            region=values.get("region"),
            endpoint=_endpoint(values, session.full_config),
            has_bucket_in_host=(values.get("s3") or {}).get("addressing_style") == "virtual",
            credential_provider=_credential_provider(session) if with_credentials else None,
        )


def _endpoint(values: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
    is_ignored = os.environ.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS") or values.get(
        "ignore_configured_endpoint_urls", ""
    )
    if is_ignored.lower() == "true":
        return None
    services = config.get("services", {}).get(values["services"]) if "services" in values else {}
    if services is None:
        raise ValueError(f"there is no section [services {values['services']}]")
    endpoint: str | None = (services.get("s3") or {}).get("endpoint_url") or values.get("endpoint_url")
    return endpoint


def _credential_provider(session: Any) -> Callable[[], dict[str, Any]] | None:
    """Return a provider of the profile's credentials, or None if it has none. obstore finds roles itself."""
    for source in ("iam-role", "container-role"):
        session.get_component("credential_provider").remove(source)
    if not (credentials := session.get_credentials()):
        return None

    def provide() -> dict[str, Any]:
        keys = credentials.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + _CREDENTIALS_LAST,
        }

    provide()  # an expired login shows only now
    return provide


def may_have_a_role() -> bool:
    """Whether to look for the pod's or the instance's role. obstore ignores the variable that forbids it."""
    is_forbidden = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    return not is_forbidden or any(map(os.environ.get, _ROLE_VARIABLES))


def list_folder(
    bucket: str, prefix: str, config: Mapping[str, str], proxy: str | None
) -> tuple[dict[str, StoredObject], list[str]]:
    """Return the objects and the folders by their whole keys, whatever those are. Raises ValueError."""
    import botocore.config
    import botocore.session

    objects, folders = {}, []
    with _as_value_error("it cannot be listed"):
        client = botocore.session.Session().create_client(
            "s3",
            region_name=config.get("region", "us-east-1"),
            endpoint_url=config.get("endpoint", "").replace(f"://{bucket}.", "://") or None,
            verify=read_profile(with_credentials=False).ca_bundle or os.environ.get("SSL_CERT_FILE"),
            aws_access_key_id=config.get("access_key_id"),
            aws_secret_access_key=config.get("secret_access_key"),
            aws_session_token=config.get("session_token"),
            config=botocore.config.Config(
                connect_timeout=5,
                read_timeout=15,
                proxies={"http": proxy, "https": proxy} if proxy else None,
                s3={
                    "addressing_style": "virtual" if f"://{bucket}." in config.get("endpoint", "") else "path"
                },
            ),
        )
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix, Delimiter="/")
        for page in pages:
            folders += [folder["Prefix"] for folder in page.get("CommonPrefixes", ())]
            for listed in page.get("Contents", ()):
                modified = listed["LastModified"].timestamp()
                version = f"{listed.get('ETag')}-{modified}"
                objects[listed["Key"]] = StoredObject(listed["Size"], modified, version)
    return objects, folders


@contextmanager
def _as_value_error(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a faulty profile gives plain errors of many kinds, beside botocore's own
        raise ValueError(f"{what}: {error}") from None

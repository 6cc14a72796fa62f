"""Where ckptd finds a bucket's endpoint, keys, proxy and certificate, and what it says about a slip."""

import hashlib
import json
import os
import subprocess
import sys

import pytest
from support.driving import cli, spawn
from support.mirrors import resume
from support.saves import write_run
from support.servers import KEY, SECRET
from support.stand_in_bucket import StandInBucket

from ckptd.mirror.remote.bucket_settings import bucket_settings
from ckptd.mirror.remote.bucket_store import _RETRIES
from ckptd.mirror.remote.connect import open_store

URL = "s3://bucket/gpt"
NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
KEYS = f"aws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n"


@pytest.fixture
def profile(bucket, set_variables, tmp_path):
    """Writes the AWS config file, and leaves the endpoint and the keys to it."""

    def write(text, **variables):
        (tmp_path / "aws-config").write_text(text.replace("ENDPOINT", bucket.endpoint))
        set_variables(**NO_KEYS | {"AWS_REGION": None, "AWS_ENDPOINT_URL": None} | variables)
        # No request may be made before it is certain where it would go.
        assert bucket_settings("s3", "bucket").config["endpoint"] == bucket.endpoint

    return write


def signed_with(bucket):
    """The key and the region of the last request."""
    scope = bucket.requests[-1]["Authorization"].partition("Credential=")[2].split("/")
    return scope[0], scope[2]


@pytest.mark.parametrize(
    ("text", "variables", "region"),
    [
        (f"[default]\nendpoint_url=ENDPOINT\nregion=auto\n{KEYS}", {}, "auto"),
        (f"[default]\nendpoint_url=ENDPOINT\nregion=auto\n{KEYS}", {"AWS_REGION": "west"}, "west"),
        (
            f"[profile lab]\nservices=own\n{KEYS}[services own]\ns3=\n  endpoint_url=ENDPOINT\n",
            {"AWS_PROFILE": "lab"},
            "us-east-1",
        ),
        (
            "[default]\nendpoint_url=ENDPOINT\naws_access_key_id=other\naws_secret_access_key=other\n",
            {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET},
            "us-east-1",
        ),
    ],
    ids=["default", "the variable's region", "services", "the variables' keys"],
)
def test_a_profile_gives_what_the_variables_leave_open(run, bucket, profile, text, variables, region):
    profile(text, **variables)
    assert resume(run, URL).code == 3 and signed_with(bucket) == (KEY, region)


def test_a_default_profile_gets_its_keys_from_a_program(run, bucket, profile, tmp_path):
    keys = tmp_path / "keys.json"
    keys.write_text(json.dumps({"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET}))
    profile(f"[default]\nendpoint_url=ENDPOINT\ncredential_process=cat {keys}\n")
    assert resume(run, URL).code == 3 and signed_with(bucket)[0] == KEY


@pytest.mark.integration
def test_a_default_profile_uses_the_single_sign_on(run, bucket, set_variables, tmp_path):
    text = "[default]\nsso_start_url=ENDPOINT\nsso_region=us-east-1\nsso_account_id=1\nsso_role_name=job\n"
    (tmp_path / "aws-config").write_text(text.replace("ENDPOINT", bucket.endpoint))
    granted = {"accessKeyId": "granted", "secretAccessKey": SECRET, "sessionToken": "t", "expiration": 4e12}
    answer = json.dumps({"roleCredentials": granted})
    bucket.meddle = lambda request: "federation" in request.path and request.answer(200, answer)
    # botocore looks up the home folder when it is imported. AWS_ENDPOINT_URL also holds for the sign-on.
    set_variables(**NO_KEYS, HOME=tmp_path)
    before_login = spawn("resume", run, "--mirror", URL)
    assert before_login.code == 75 and "SSO" in before_login.err and not bucket.requests
    (cache := tmp_path / ".aws/sso/cache").mkdir(parents=True)
    login = {"accessToken": "token", "expiresAt": "2090-01-01T00:00:00Z"}
    (cache / f"{hashlib.sha1(bucket.endpoint.encode()).hexdigest()}.json").write_text(json.dumps(login))
    assert spawn("resume", run, "--mirror", URL).code == 3 and signed_with(bucket)[0] == "granted"


def test_a_profile_may_put_the_bucket_in_the_host(tmp_path):
    text = f"[default]\nendpoint_url=https://store.invalid\ns3=\n  addressing_style=virtual\n{KEYS}"
    (tmp_path / "aws-config").write_text(text)
    config = bucket_settings("s3", "runs").config
    assert (config["endpoint"], config["virtual_hosted_style_request"]) == (
        "https://runs.store.invalid",
        "true",
    )


def test_without_credentials_no_metadata_service_is_asked_against_the_users_wish():
    with pytest.raises(ValueError, match="no credentials"):
        bucket_settings("s3", "bucket")


@pytest.mark.parametrize("name", ["AWS_ACCESS_KEY_ID", "AWS_ENDPOINT_URL", "AWS_REGION"])
def test_a_last_newline_in_a_variable_does_no_harm(run, bucket, set_variables, name):
    set_variables(**{name: f"{bucket.variables[name]}\n"}, AWS_ENDPOINT_URL_S3="", AWS_SESSION_TOKEN="")
    assert resume(run, URL).code == 3 and signed_with(bucket) == (KEY, "us-east-1")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_ENDPOINT_URL", "127.0.0.1:PORT"),
        ("AWS_ENDPOINT_URL", '"http://127.0.0.1:PORT"'),
        ("AWS_ACCESS_KEY_ID", "hunter2\nhunter2"),
        ("AWS_SESSION_TOKEN", "hunter2\x01"),
        ("AWS_REGION", "us east"),
    ],
)
def test_a_slip_in_a_variable_is_named_and_the_disks_save_is_used(run, bucket, set_variables, name, value):
    set_variables(**{name: value.replace("PORT", str(bucket.server_port))})
    result = resume(write_run(run, "10"), URL)
    assert result.path.name == "step_10.pt" and name in result.err and "hunter2" not in result.err


def test_the_stores_own_proxy_variable_is_used(run, bucket, set_variables):
    with StandInBucket() as proxy:
        set_variables(AWS_PROXY_URL=proxy.endpoint)
        assert resume(run, URL).code == 3 and proxy.requests and not bucket.requests


@pytest.mark.integration
def test_a_private_authority_is_trusted_once_it_is_named(run, tmp_path, set_variables, monkeypatch):
    monkeypatch.setitem(_RETRIES, "max_retries", 0)
    new = "openssl req -x509 -newkey rsa:2048 -nodes -days 2"
    for more in (
        "-subj /CN=authority -keyout ca.key -out ca.pem",
        "-subj /CN=store -keyout store.key -out store.pem -CA ca.pem -CAkey ca.key"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{new} {more}".split(), cwd=tmp_path, check=True, capture_output=True)
    with StandInBucket((tmp_path / "store.pem", tmp_path / "store.key")) as server:
        set_variables(**server.variables)
        untrusted = resume(run, URL)
        assert untrusted.code == 75 and "not trusted (UnknownIssuer)" in untrusted.err
        set_variables(AWS_CA_BUNDLE=tmp_path / "ca.pem")
        assert resume(run, URL).code == 3
        (tmp_path / "aws-config").write_text(f"[default]\nca_bundle={tmp_path}/ca.pem\n")
        set_variables(AWS_CA_BUNDLE=None)
        assert resume(run, URL).code == 3


@pytest.mark.parametrize(
    ("text", "config"),
    [
        (
            "DefaultEndpointsProtocol=https;AccountName=lab;AccountKey=a2V5==;EndpointSuffix=core.invalid",
            {"account_name": "lab", "account_key": "a2V5==", "endpoint": "https://lab.blob.core.invalid"},
        ),
        (
            "BlobEndpoint=https://lab.invalid/;SharedAccessSignature=sv=1&sig=a%3D",
            {"account_name": "lab", "sas_key": "sv=1&sig=a%3D", "endpoint": "https://lab.invalid/"},
        ),
    ],
)
def test_azures_connection_string_is_read(set_variables, text, config):
    set_variables(AZURE_STORAGE_CONNECTION_STRING=text)
    assert bucket_settings("az", "box").config == config
    set_variables(AZURE_STORAGE_ACCOUNT_NAME="other")
    assert bucket_settings("az", "box").config == {"account_name": "other"}


@pytest.fixture
def federated(bucket, set_variables, tmp_path):
    """Google credentials that exchange a pod's token at the stand-in."""
    (tmp_path / "token").write_text("the pod's token")
    credentials = {
        "type": "external_account",
        "audience": "pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{bucket.endpoint}/exchange",
        "credential_source": {"file": str(tmp_path / "token")},
    }
    (file := tmp_path / "google.json").write_text(json.dumps(credentials))
    answer = json.dumps({"access_token": "granted", "expires_in": 3600})
    bucket.meddle = lambda request: request.key == "exchange" and request.answer(200, answer)
    set_variables(GOOGLE_APPLICATION_CREDENTIALS=file, GOOGLE_BASE_URL=bucket.endpoint)


@pytest.mark.integration
@pytest.mark.usefixtures("federated")
def test_federated_google_credentials_are_exchanged(run, bucket):
    pytest.importorskip("google.auth")
    assert resume(run, "gs://bucket/gpt").code == 3
    assert bucket.requests[-1]["Authorization"] == "Bearer granted"


@pytest.mark.usefixtures("federated")
def test_federated_google_credentials_say_what_they_need(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.auth.credentials", None)
    result = cli("doctor", write_run(run, "10"), "--mirror", "gs://bucket/gpt")
    assert result.code == 2 and "google-auth" in result.out + result.err


def test_the_name_of_a_service_account_is_not_taken_for_a_key_file(bucket, set_variables):
    set_variables(SERVICE_ACCOUNT="trainer", GOOGLE_BEARER_TOKEN="token", GOOGLE_BASE_URL=bucket.endpoint)
    assert open_store("gs://bucket").children("") == ({}, []) and os.environ["SERVICE_ACCOUNT"] == "trainer"

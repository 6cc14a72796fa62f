"""The mirror on real servers: MinIO, Azurite, and Garage, which ignores conditional writes."""

import os
import re
import shutil
import socket
import threading
import time
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.driving import Daemon, cli, spawn
from support.mirrors import lose, resume, send
from support.processes import ROOT, until
from support.saves import save_file_at, save_folder_at, snapshot, steps_in, write_run
from support.servers import BUCKET, KEY, SECRET, Azurite, Garage, Minio, s3_variables

from ckptd.mirror.remote.bucket_settings import bucket_settings
from ckptd.mirror.remote.bucket_store import BucketStore
from ckptd.mirror.remote.connect import open_store

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module", params=[Minio, Azurite, Garage])
def started(request, tmp_path_factory):
    server = request.param(tmp_path_factory.mktemp("server"))
    yield server
    server.kill()


@pytest.fixture
def server(started, monkeypatch):
    for name, value in started.variables.items():
        monkeypatch.setenv(name, value)
    return started


@pytest.fixture
def url(server):
    return f"{server.url}/{os.urandom(4).hex()}"


def steps_at(url, run):
    (only,) = spawn("ls", run, "--mirror", url, "--json").json["runs"]
    return sorted(save["step"] for save in only["mirror"]["checkpoints"])


def test_s3_copies_a_save_that_has_two_names(run, server, url, monkeypatch):
    real, sent = BucketStore.write_stream, []
    monkeypatch.setattr(BucketStore, "write_stream", lambda *given: sent.append(given[1]) or real(*given))
    shutil.copy(write_run(run, "10", name="step #{}.pt") / "step #10.pt", run / "last.pt")
    send(run, url)
    before = snapshot(run)
    lose(run)
    assert spawn("restore", url, run, "--all").code == 0 and snapshot(run) == before
    assert len(sent) == (2 if isinstance(server, Azurite) else 1)


@pytest.mark.parametrize("is_noticed", [False, True])
def test_damage_is_not_copied_to_the_second_name(run, url, tmp_path, is_noticed):
    content = (write_run(run, "10") / "step_10.pt").read_bytes()
    send(run, url)
    store = open_store(url)
    (key,) = store.walk("ckptd-mirror/saves")
    time.sleep(1.1)  # some stores keep whole seconds
    store.write(f"ckptd-mirror/saves/{key}", content[:-1] + b"x")
    if is_noticed:
        assert resume(tmp_path / "first", url).code == 4
    shutil.copy(run / "step_10.pt", run / "last.pt")
    send(run, url)
    assert resume(tmp_path / "second", url).path.read_bytes() == content


def test_saves_with_any_names_go_there_and_back(run, url):
    odd = run / os.fsdecode(b"a b#?%41\\*\n\xff\xc3\xa9.")
    assert spawn("resume", run, "--mirror", url).code == 3
    folder = save_folder_at(odd, 10, size=2_500_000)  # its files have two parts each
    (folder / "empty").touch()
    (odd / "vocab+\t.txt").write_text("words")
    before = snapshot(run)
    flags = ["--mirror", url, "--settle", 0, "--set", "mirror.include=['vocab*']"]
    assert spawn("run", run, "--once", *flags).code == 0
    shutil.rmtree(run)
    assert spawn("resume", run, "--mirror", url).path == folder and snapshot(run) == before


def test_pruning_needs_conditional_writes_or_a_declared_owner(run, server, url):
    flags = [run, "--mirror", url, "--set", "mirror.keep.latest=1"]
    for step in (10, 20):
        save_file_at(run, step)
        result = spawn("run", "--once", *flags)
    ignores_conditions = isinstance(server, Garage)
    assert (result.code, "locks-unreliable" in result.err) == (0, ignores_conditions)
    assert steps_at(url, run) == ([10, 20] if ignores_conditions else [20])
    assert spawn("doctor", *flags).code == (2 if ignores_conditions else 0)
    assert spawn("run", "--once", *flags, "--set", "owner=true").code == 0 and steps_at(url, run) == [20]


@pytest.mark.parametrize("fault", ["secret", "bucket"])
def test_a_refusal_is_never_a_fresh_start_and_shows_no_secret(run, server, url, monkeypatch, tmp_path, fault):
    wrong = "d3Jvbmdfc2VjcmV0"
    if fault == "secret":
        monkeypatch.setenv(
            "AWS_SECRET_ACCESS_KEY" if server.scheme == "s3" else "AZURE_STORAGE_ACCOUNT_KEY", wrong
        )
    else:
        url = url.replace("//bucket", "//absent")
    refused = spawn("exec", run, "--mirror", url, "--", "echo", "started")
    assert (refused.code, refused.out) == (75, "") and ("403" if fault == "secret" else "404") in refused.err
    flags = [
        "--keep-latest",
        1,
        "--set",
        "mirror.keep.latest=2",
        "--settle",
        0,
        "--status-file",
        tmp_path / "status",
    ]
    once = spawn("run", write_run(run, "10 20 30"), "--once", "--mirror", url, *flags)
    assert once.code == 75 and "mirror-unreachable" in once.err and steps_in(run) == [20, 30]
    stored = (path.read_text() for path in (tmp_path / "status", *run.glob(".ckptd/*.json*")))
    assert not [
        secret for secret in (wrong, SECRET, KEY) if secret in "".join([refused.err, once.err, *stored])
    ]


@pytest.mark.campaign
def test_the_daemon_catches_up_after_an_outage(run, server, url, tmp_path):
    with Daemon(tmp_path / "daemon", write_run(run, "10"), "--mirror", url) as daemon:
        until(lambda: daemon.status["runs"][0]["mirror"]["current"])
        server.process.terminate()  # Azurite keeps its index in memory until it is told to end
        server.process.wait()
        try:
            save_file_at(run, 20)
            until(lambda: daemon.problems == {"mirror-unreachable"})
        finally:
            server.start()
        until(lambda: daemon.status["runs"][0]["mirror"]["resume_step"] == 20 and not daemon.problems, 120)


@pytest.mark.campaign
def test_a_server_that_never_answers_ends_the_wait(run, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for name, value in s3_variables(silent.getsockname()[1]).items():
            monkeypatch.setenv(name, value)
        assert spawn("resume", run, "--mirror", "s3://bucket").code == 75


@pytest.mark.parametrize("started", [Minio], indirect=True)
def test_an_aws_profile_is_used_with_its_endpoint(run, server, url, tmp_path, set_variables):
    (tmp_path / "aws-credentials").write_text(
        f"[lab]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}"
    )
    (tmp_path / "aws-config").write_text(
        f"[profile lab]\nendpoint_url={server.variables['AWS_ENDPOINT_URL']}"
    )
    set_variables(
        AWS_PROFILE="lab", AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None, AWS_ENDPOINT_URL=None
    )
    assert bucket_settings("s3", BUCKET).config["endpoint"] == server.variables["AWS_ENDPOINT_URL"]
    assert spawn("run", write_run(run, "10"), "--once", "--mirror", url).code == 0
    assert resume(lose(run), url).path.name == "step_10.pt"
    set_variables(AWS_PROFILE="mistyped", AWS_ENDPOINT_URL=server.variables["AWS_ENDPOINT_URL"])
    assert "mistyped" in resume(run, url).err


@pytest.mark.parametrize("started", [Minio], indirect=True)
def test_doctor_says_that_a_locked_and_versioned_bucket_frees_no_room(run, server, url):
    server.client().create_bucket(Bucket="locked", ObjectLockEnabledForBucket=True)
    assert not send(write_run(run, "10"), "s3://locked/run").problems
    flags = ["--set", "mirror.keep.latest=1"]
    assert "keeps versions" in cli("doctor", run, "--mirror", "s3://locked/run", *flags).out
    assert "keeps versions" not in cli("doctor", run, "--mirror", url, *flags).out


@pytest.mark.parametrize("started", [Azurite], indirect=True)
def test_the_variables_of_azures_command_line_work(run, server, url, set_variables):
    key, endpoint = (server.variables[f"AZURE_STORAGE_{name}"] for name in ("ACCOUNT_KEY", "ENDPOINT"))
    set_variables(AZURE_STORAGE_ACCOUNT_NAME=None, AZURE_STORAGE_ACCOUNT_KEY=None)
    set_variables(AZURE_STORAGE_ACCOUNT="account", AZURE_STORAGE_KEY=key)
    assert not send(write_run(run, "10"), url).problems
    set_variables(AZURE_STORAGE_ACCOUNT=None, AZURE_STORAGE_KEY=None, AZURE_STORAGE_ENDPOINT=None)
    set_variables(
        AZURE_STORAGE_CONNECTION_STRING=f"AccountName=account;AccountKey={key};BlobEndpoint={endpoint};"
    )
    assert bucket_settings("az", BUCKET).config["endpoint"] == endpoint
    assert resume(lose(run), url).path.name == "step_10.pt"


def test_a_store_that_refuses_the_crc_gets_signed_parts(run, tmp_path, monkeypatch):
    server, refused = Minio(tmp_path / "server"), []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if "crc64nvme" in str(self.headers).lower():
                refused.append(self.path)
                return self.send_error(400)
            with closing(HTTPConnection("127.0.0.1", server.port)) as real:
                real.request(self.command, self.path, body, dict(self.headers))
                answer = real.getresponse()
                self.send_response_only(answer.status)
                for name, value in answer.getheaders():
                    if name.lower() != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                return self.wfile.write(answer.read())

        do_PUT = do_POST = do_DELETE = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            for name, value in s3_variables(proxy.server_port).items():
                monkeypatch.setenv(name, value)
            before = snapshot(save_folder_at(run, 10, size=2_500_000))
            assert spawn("run", run, "--once", "--mirror", server.url, "--settle", 0).code == 0
            assert refused and snapshot(spawn("restore", server.url, tmp_path / "new").path) == before
        finally:
            proxy.shutdown()
            server.kill()


def test_the_manuals_policy_is_enough(run, tmp_path, monkeypatch):
    import boto3

    server = Minio(tmp_path / "server")
    try:
        policy = re.search(r'```json\n(\{"Version.*?)```', (ROOT / "docs/mirror.md").read_text(), re.DOTALL)[
            1
        ]
        account = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
        sts = boto3.client("sts", endpoint_url=server.variables["AWS_ENDPOINT_URL"], **account)
        role = {"RoleArn": "arn:aws:iam::000000000000:role/job", "RoleSessionName": "job"}
        granted = sts.assume_role(**role, Policy=policy)["Credentials"]
        names = {
            "ACCESS_KEY_ID": "AccessKeyId",
            "SECRET_ACCESS_KEY": "SecretAccessKey",
            "SESSION_TOKEN": "SessionToken",
        }
        for name, value in (server.variables | {f"AWS_{k}": granted[v] for k, v in names.items()}).items():
            monkeypatch.setenv(name, value)
        url, flags = f"{server.url}/runs", ["--set", "mirror.keep.latest=1"]
        for step in (10, 20):
            save_file_at(run, step, size=2_500_000)
            assert spawn("run", run, "--once", "--mirror", url, *flags).code == 0
        assert steps_at(url, run) == [20] and spawn("doctor", run, "--mirror", url, *flags).code == 0
        assert spawn("restore", url, tmp_path / "new").code == 0
        assert spawn("doctor", run, "--mirror", f"{server.url}/other").code == 2
    finally:
        server.kill()

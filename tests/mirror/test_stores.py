"""The mirror on real servers: MinIO, Azurite, and Garage, which ignores conditional writes."""

import os
import shutil
import socket

import pytest
from support.driving import Daemon, cli, spawn
from support.processes import until
from support.saves import save_file_at, save_folder_at, snapshot, steps_in, write_run
from support.servers import KEY, SECRET, Azurite, Garage, Minio, s3_variables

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
    return sorted(each["step"] for each in only["mirror"]["checkpoints"])


def test_saves_with_any_names_go_there_and_back(run, url):
    odd = run / os.fsdecode(b"a b#?%41\\*\n\xff\xc3\xa9.")
    assert spawn("resume", run, "--mirror", url).code == 3
    folder = save_folder_at(odd, 10, size=2_500_000)  # its files have two parts each
    (folder / "empty").touch()
    (odd / "vocab+\t.txt").write_text("words")
    before = snapshot(run)
    assert spawn("run", run, "--once", "--mirror", url, "--settle", 0).code == 0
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
    assert not [each for each in (wrong, SECRET, KEY) if each in "".join([refused.err, once.err, *stored])]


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


def test_a_server_that_never_answers_ends_the_wait(run, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for name, value in s3_variables(silent.getsockname()[1]).items():
            monkeypatch.setenv(name, value)
        assert spawn("resume", run, "--mirror", "s3://bucket").code == 75


def test_an_aws_profile_is_used(run, tmp_path, monkeypatch):
    server = Minio(tmp_path / "server")
    try:
        for name in ("AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT"):
            monkeypatch.setenv(name, server.variables[name])
        (file := tmp_path / "credentials").write_text(
            f"[lab]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}"
        )
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_PROFILE", "lab")
        assert spawn("resume", run, "--mirror", server.url).code == 3
        monkeypatch.setenv("AWS_PROFILE", "mistyped")
        assert "mistyped" in cli("resume", run, "--mirror", server.url).err
    finally:
        server.kill()

import fcntl
import importlib
import logging
import os
import shutil
import signal
from pathlib import Path

import pytest

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "RAY_USAGE_STATS_ENABLED": "0", "OMP_NUM_THREADS": "1"}
pytest.register_assert_rewrite("support")
# A shell starts background jobs with SIGINT ignored, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("CKPTD_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    monkeypatch.setattr("ckptd.store.volumes._BY_DEVICE", {})
    yield
    logging.getLogger("ckptd").handlers = []


@pytest.fixture
def run(tmp_path):
    return tmp_path / "runs" / "run"


@pytest.fixture
def trained(tmp_path_factory):
    """What `runs/SCRIPT.py` writes, given "SCRIPT" or "SCRIPT VARIANT". All tests share it: do not write."""
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / "real-runs"
    cache.mkdir(exist_ok=True)

    def train_once(which):
        script, *arguments = which.split()
        source = cache / which.replace(" ", "-")
        with (cache / f"{source.name}.lock").open("a+") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            if not os.fstat(lock.fileno()).st_size:
                shutil.rmtree(source, ignore_errors=True)
                source.mkdir()
                importlib.import_module(f"runs.{script}").main(source, *arguments)
                lock.write("done")
                lock.flush()
        return source

    return train_once


@pytest.fixture
def real_run(tmp_path, trained):
    """A copy of what `runs/SCRIPT.py` writes, given "SCRIPT" or "SCRIPT VARIANT". Each is trained once."""

    def copy(which):
        source = trained(which)
        return Path(shutil.copytree(source, tmp_path / source.name, symlinks=True))

    return copy


@pytest.fixture
def mirror(tmp_path):
    (tmp_path / "mirror").mkdir()
    return tmp_path / "mirror"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"

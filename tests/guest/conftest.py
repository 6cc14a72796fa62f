import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True, scope="session")
def _only_in_the_guest():
    """These tests start services and mount filesystems."""
    if "systemd.run=/srv/check.sh" not in Path("/proc/cmdline").read_text():
        pytest.exit("run these with `make guest`")
    assert os.listdir("/sys/class/net") == ["lo"]


def pytest_runtest_logreport(report):
    """Show a failure at once, since the rest takes many minutes."""
    if report.failed:
        print(f"\n{report.longreprtext}\n{report.capstdout}", flush=True)

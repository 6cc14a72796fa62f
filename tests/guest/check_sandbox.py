"""A worker under the limits that systemd or a container sets."""

from pathlib import Path

import pytest
from guest import sh


@pytest.fixture(autouse=True)
def _bus():
    sh("systemctl start dbus.socket dbus.service")  # for systemd-run


def test_the_sandbox_lets_a_worker_see_the_page_cache():
    lines = Path("/etc/systemd/system/ckptd@.service").read_text().splitlines()
    sandbox = " ".join(f"-p '{line}'" for line in lines if line.startswith("SystemCall"))
    file = "/srv/saves/large/step_1.pt"
    script = f"from ckptd.verify.page_cache import _uncached; print(_uncached('{file}', 1 << 20))"
    sh("sync; echo 1 > /proc/sys/vm/drop_caches")
    assert (
        sh(f'systemd-run -q --wait --pipe {sandbox} /opt/ckptd/bin/python -c "{script}"') == "[(0, 1048576)]"
    )


def test_a_worker_fails_before_the_kernel_would_kill_its_whole_container():
    script = "from ckptd.daemon.worker_main import _limit_memory as limit; limit(); bytearray(1 << 30)"
    limited = "systemd-run -q --wait --pipe -p MemoryMax=1G -p OOMPolicy=kill"
    assert "MemoryError" in sh(f'{limited} /opt/ckptd/bin/python -c "{script}" 2>&1', codes=(1,))

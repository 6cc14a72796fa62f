import os

import pytest
from support.stand_in_bucket import StandInBucket

from ckptd.mirror.remote.connect import open_store


@pytest.fixture(autouse=True)
def _no_cloud_settings(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws-credentials"))
    open_store.cache_clear()


@pytest.fixture
def set_variables(monkeypatch):
    """Sets variables, and removes those that are None. The next request is made with them."""

    def change(**variables):
        for name, value in variables.items():
            if value is None:
                monkeypatch.delenv(name, raising=False)
            else:
                monkeypatch.setenv(name, str(value))
        open_store.cache_clear()

    return change


@pytest.fixture
def bucket(set_variables):
    with StandInBucket() as server:
        set_variables(**server.variables)
        yield server

"""Real object stores on loopback. Each gives the variables that a user would set, with dummy secrets."""

import base64
import os
import shutil
import socket
import subprocess
from contextlib import suppress

import pytest

from support.processes import until

KEY, SECRET = "GK" + "0" * 24, "5ec12e7" + "0" * 57
BUCKET = "bucket"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def s3_variables(port):
    endpoint = f"http://127.0.0.1:{port}"
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_METADATA_ENDPOINT": endpoint,
    }


class Server:
    """Starts a store with one empty bucket. It can be killed, and started again with its data."""

    program = scheme = None
    own_variables = ()

    def __init__(self, folder):
        if not shutil.which(self.program):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(
                f"{self.program} is absent; `make servers` fetches it"
            )
        self.folder, self.port = folder, free_port()
        self.url, self.variables = f"{self.scheme}://{BUCKET}", s3_variables(self.port)
        folder.mkdir(parents=True, exist_ok=True)
        self.start()
        try:
            self.make_bucket()
        except BaseException:
            self.kill()
            raise

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self.command(), env=os.environ | dict(self.own_variables), stdout=log, stderr=log
            )
        until(self.is_up)

    def is_up(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False

    def kill(self):
        self.process.kill()
        self.process.wait()


class Minio(Server):
    program, scheme = "minio", "s3"
    own_variables = (
        ("MINIO_ROOT_USER", KEY),
        ("MINIO_ROOT_PASSWORD", SECRET),
        ("MINIO_UPDATE", "off"),
        ("MINIO_BROWSER", "off"),
        ("MINIO_CALLHOME_ENABLE", "off"),
    )

    def command(self):
        place = ["--address", f"127.0.0.1:{self.port}", "--certs-dir", self.folder / "certs"]
        return ["minio", "server", "--quiet", *place, self.folder / "data"]

    def is_up(self):
        from botocore.exceptions import BotoCoreError, ClientError

        with suppress(BotoCoreError, ClientError):
            return super().is_up() and self.client().list_buckets()
        return False

    def client(self):
        import boto3
        from botocore.config import Config

        return boto3.client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{self.port}",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            region_name="us-east-1",
            config=Config(retries={"total_max_attempts": 1}, defaults_mode="legacy"),
        )

    def make_bucket(self):
        self.client().create_bucket(Bucket=BUCKET)


class Garage(Server):
    """It takes a conditional write for an ordinary one."""

    program, scheme = "garage", "s3"

    def command(self):
        if not (config := self.folder / "garage.toml").exists():
            rpc = f"127.0.0.1:{free_port()}"
            config.write_text(
                f'metadata_dir = "{self.folder}/meta"\ndata_dir = "{self.folder}/data"\n'
                f'replication_factor = 1\nrpc_secret = "{SECRET}"\n'
                f'rpc_bind_addr = "{rpc}"\nrpc_public_addr = "{rpc}"\n'
                f'[s3_api]\ns3_region = "us-east-1"\napi_bind_addr = "127.0.0.1:{self.port}"\n'
            )
        return ["garage", "-c", config, "server"]

    def make_bucket(self):
        def garage(*words):
            command = ["garage", "-c", self.folder / "garage.toml", *words]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

        garage("layout", "assign", "-z", "here", "-c", "10G", garage("node", "id", "-q").partition("@")[0])
        garage("layout", "apply", "--version", "1")
        garage("bucket", "create", BUCKET)
        garage("key", "import", "--yes", KEY, SECRET)
        garage("bucket", "allow", "--read", "--write", BUCKET, "--key", KEY)


class Azurite(Server):
    program, scheme = "azurite-blob", "az"
    _KEY = base64.b64encode(SECRET.encode()).decode()
    own_variables = (("AZURITE_ACCOUNTS", f"account:{_KEY}"),)

    def command(self):
        place = ["--blobHost", "127.0.0.1", "--blobPort", str(self.port), "--location", self.folder]
        return ["azurite-blob", *place, "--disableTelemetry", "--skipApiVersionCheck", "--silent"]

    def make_bucket(self):
        from azure.storage.blob import BlobServiceClient

        endpoint = f"http://127.0.0.1:{self.port}/account"
        self.variables = {
            "AZURE_STORAGE_ACCOUNT_NAME": "account",
            "AZURE_STORAGE_ACCOUNT_KEY": self._KEY,
            "AZURE_STORAGE_ENDPOINT": endpoint,
            "AZURE_MSI_ENDPOINT": endpoint,
        }
        credential = {"account_name": "account", "account_key": self._KEY}
        BlobServiceClient(endpoint, credential).create_container(BUCKET)

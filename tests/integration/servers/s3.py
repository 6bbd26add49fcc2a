"""An S3 store, by SeaweedFS."""

import json
import signal
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlparse

from pyarrow.fs import AwsStandardS3RetryStrategy, FileSelector, FileType, S3FileSystem

from tests.integration.servers.install import conda_programs
from tests.integration.servers.process import HOST, Process, accepts, free_port

BUCKET = "lake"
ACCESS_KEY = "lake-admin"
SECRET_KEY = "s3-secret-of-the-tests"

# Each of these buckets also has a key, named after it, that opens no other.
GUARDED_BUCKETS = ("source-only", "rest-only", "imitation--table-s3")


@dataclass(frozen=True)
class S3:
    port: int
    process: Process

    @property
    def endpoint(self) -> str:
        return f"http://{HOST}:{self.port}"

    def properties(self, access_key: str = ACCESS_KEY) -> Mapping[str, str]:
        """PyIceberg's properties for this store."""
        return {
            "s3.endpoint": self.endpoint,
            "s3.region": "us-east-1",
            "s3.access-key-id": access_key,
            "s3.secret-access-key": SECRET_KEY,
        }

    def read(self, location: str) -> bytes:
        with _client(self.port).open_input_stream(location.removeprefix("s3://")) as stream:
            return bytes(stream.read())

    def files(self, location: str) -> set[str]:
        """Every object under an `s3://` location, or every file under a local one."""
        if location.startswith("file:"):
            return {str(path) for path in Path(urlparse(location).path).rglob("*") if path.is_file()}
        selector = FileSelector(location.removeprefix("s3://"), recursive=True, allow_not_found=True)
        found = _client(self.port).get_file_info(selector)
        return {f"s3://{info.path}" for info in found if info.type == FileType.File}


@contextmanager
def s3_store(folder: Path) -> Iterator[S3]:
    (folder / "data").mkdir(parents=True, exist_ok=True)
    actions = ("Read", "Write", "List")
    grants = {
        ACCESS_KEY: ["Admin", *actions],
        **{bucket: [f"{action}:{bucket}" for action in actions] for bucket in GUARDED_BUCKETS},
    }
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET_KEY}], "actions": allowed}
        for key, allowed in grants.items()
    ]
    (folder / "identities.json").write_text(json.dumps({"identities": identities}))
    ports = {
        f"{service}.{kind}": free_port()
        for service in ("master", "volume", "filer", "s3")
        for kind in ("port", "port.grpc")
    }
    port = ports["s3.port"]

    # Not under `folder`, whose path may be too long for a socket.
    with tempfile.TemporaryDirectory() as sockets:
        options = {
            **ports,
            "dir": folder / "data",
            "ip": HOST,
            "ip.bind": HOST,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 100,
            "volume.preStopSeconds": 0,
            "filer.localSocket": f"{sockets}/filer",
            "s3": "true",
            "s3.config": folder / "identities.json",
            "s3.localSocket": f"{sockets}/s3",
            "s3.port.iceberg": 0,
        }
        command = [conda_programs("seaweedfs") / "weed", "server", *(f"-{k}={v}" for k, v in options.items())]
        with Process(
            command,
            log=folder / "s3.log",
            ready=lambda: accepts(port) and _stores(port),
            stop_signal=signal.SIGKILL,
        ) as process:
            yield S3(port, process)


def _stores(port: int) -> bool:
    client = _client(port)
    for bucket in (BUCKET, *GUARDED_BUCKETS):
        client.create_dir(bucket)
    with client.open_output_stream(f"{BUCKET}/ready") as file:
        file.write(b"ready")
    return True


def _client(port: int) -> S3FileSystem:
    return S3FileSystem(
        endpoint_override=f"http://{HOST}:{port}",
        region="us-east-1",
        access_key=ACCESS_KEY,
        secret_key=SECRET_KEY,
        allow_bucket_creation=True,
        retry_strategy=AwsStandardS3RetryStrategy(max_attempts=1),
    )

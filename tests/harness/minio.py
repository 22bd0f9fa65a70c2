"""MinIO, a real S3 server: a trail's store, and the storage behind the Snowflake stand-in's stages."""

import json
import os
import secrets
import subprocess
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from standins.certificates import Authority
from standins.snowflake.account import Stage
from standins.snowflake.storage import REGION, Storage

from .conda import from_conda_forge
from .system import free_port, public_folder, wait_for

BUCKET, DOMAIN = "bucket", "s3.test"
# A signature covers the path, in which each of these characters is written in its own way.
FOLDER = "stages/a b+c=$é"
OFFLINE = {"MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_BROWSER": "off"}


def program() -> Path:
    return from_conda_forge("minio-server", "minio", public_folder("minio") / "env")


class Minio:
    """Listens on a free loopback port, with TLS if it has an authority, and has one bucket."""

    def __init__(self, folder: Path, authority: Authority | None = None) -> None:
        self.folder, self.authority, self.port = folder, authority, free_port()
        self.url = f"{'https' if authority else 'http'}://127.0.0.1:{self.port}"
        self.user, self.password = "administrator", secrets.token_hex()
        (certificates := folder / "certificates").mkdir(parents=True)
        if authority:
            certificate, end, key = authority.server_file.read_text().partition("-----END CERTIFICATE-----\n")
            (certificates / "public.crt").write_text(certificate + end)
            (certificates / "private.key").write_text(key)
        login = {"MINIO_ROOT_USER": self.user, "MINIO_ROOT_PASSWORD": self.password}
        place = {"MINIO_DOMAIN": DOMAIN, "MINIO_SITE_REGION": REGION, "HOME": str(folder), "PATH": os.environ["PATH"]}
        command = [program(), "server", f"--address=127.0.0.1:{self.port}", f"--certs-dir={certificates}", "data"]
        with open(folder / "log", "w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=folder, env=login | place | OFFLINE, stdout=log, stderr=log
            )
        self.s3, self.sts = self._client("s3"), self._client("sts")
        try:
            wait_for(self._create_bucket, "MinIO to start")
        except BaseException:
            self.stop()
            raise

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def _client(self, service: str) -> Any:
        return boto3.Session(self.user, self.password, region_name=REGION).client(
            service,
            endpoint_url=self.url,
            verify=str(self.authority.file) if self.authority else None,
            config=Config(proxies={}, retries={"total_max_attempts": 1}, defaults_mode="legacy"),
        )

    def _create_bucket(self) -> bool:
        if self.process.poll() is not None:
            raise OSError(f"MinIO did not start:\n{self.log}")
        if self.url not in self.log:
            return False
        try:
            self.s3.create_bucket(Bucket=BUCKET)
        except (BotoCoreError, ClientError):
            return False
        return True

    def variables(self, url: str = "") -> dict[str, str]:
        """The environment in which piste reaches it, or whatever is at this URL."""
        login = {"AWS_ACCESS_KEY_ID": self.user, "AWS_SECRET_ACCESS_KEY": self.password}
        return login | {"AWS_ENDPOINT_URL": url or self.url, "AWS_REGION": REGION}

    def credentials_to_write(self, folder: str) -> dict[str, str]:
        """Temporary ones for that folder alone, in the form of Snowflake's reply to PUT."""
        allow = {"Effect": "Allow", "Action": ["s3:PutObject"], "Resource": [f"arn:aws:s3:::{BUCKET}/*/{folder}/*"]}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [allow]})
        role = {"RoleArn": "arn:aws:iam::0:role/stage", "RoleSessionName": "stage"}
        given = self.sts.assume_role(**role, Policy=policy)["Credentials"]
        names = {"AWS_KEY_ID": "AccessKeyId", "AWS_SECRET_KEY": "SecretAccessKey", "AWS_TOKEN": "SessionToken"}
        return {ours: given[theirs] for ours, theirs in names.items()}

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


class MinioStorage(Storage):
    """Sends uploads to MinIO. `collect` brings them into their stages."""

    def __init__(self, url: str, server: Minio) -> None:
        super().__init__(url)
        self.cloud, self.server = "S3", server
        # Replace those that the server has issued.
        self.wrong_credentials: dict[str, str] = {}
        # Each object as the server held it.
        self.objects: dict[str, bytes] = {}

    def instructions(self, stage: Stage, folder: str, name: str) -> dict[str, Any]:
        reply = super().instructions(stage, folder, name)
        id = reply["stageInfo"]["location"].split("/")[1]
        credentials = self.server.credentials_to_write(id) | self.wrong_credentials
        reply["stageInfo"] |= {"location": f"{BUCKET}/{FOLDER}/{id}/", "endPoint": DOMAIN, "creds": credentials}
        return reply

    def collect(self) -> None:
        """Reads new objects with boto3, and decrypts them with Snowflake's connector."""
        s3 = self.server.s3
        for key in (listed["Key"] for listed in s3.list_objects_v2(Bucket=BUCKET).get("Contents", [])):
            id, name = key.removeprefix(f"{FOLDER}/").split("/")
            if id in self._permits and key not in self.objects:
                stored = s3.get_object(Bucket=BUCKET, Key=key)
                body = stored["Body"].read()
                metadata = {field.lower(): value for field, value in stored["Metadata"].items()}
                self.store(self._permits[id], name, metadata, body)
                self.objects[key] = body

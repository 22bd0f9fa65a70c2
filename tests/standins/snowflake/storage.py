"""The cloud storage behind a stage. Uploads are checked with the vendors' own libraries where there is one."""

import base64
import hashlib
import io
import json
import os
import secrets
from dataclasses import dataclass
from email.message import Message
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from snowflake.connector.constants import EncryptionMetadata
from snowflake.connector.encryption_util import SnowflakeEncryptionUtil
from snowflake.connector.storage_client import SnowflakeFileEncryptionMaterial

from .account import Stage
from .errors import HttpStatus

EXPIRED_STATUS = {"S3": 400, "AZURE": 403, "GCS": 401, "GCS_PRESIGNED": 400}
# What Azure takes in one request that names no version of its service, if the token names an old one.
MOST_AZURE_BYTES = 64 << 20
REGION = "eu-west-1"
# The bucket's hosts if a PUT's reply names no endpoint. Clients reach them only through the stand-in's own proxy.
GLOBAL_S3_HOST, REGIONAL_S3_HOST = "bucket.s3.amazonaws.com", f"bucket.s3.{REGION}.amazonaws.com"


@dataclass
class Permit:
    stage: Stage
    folder: str
    secret: str
    material: SnowflakeFileEncryptionMaterial | None


class Storage:
    def __init__(self, url: str) -> None:
        self.url = url
        # One of EXPIRED_STATUS. Only the presigned form needs no proxy.
        self.cloud = "GCS_PRESIGNED"
        # Tests may set these fields of a PUT's `stageInfo`.
        self.stage_info: dict[str, Any] = {}
        self.expired_uploads = 0
        self.uploads: list[tuple[str, int]] = []
        self._permits: dict[str, Permit] = {}

    def instructions(self, stage: Stage, folder: str, name: str) -> dict[str, Any]:
        """The reply to a PUT statement."""
        id, secret = secrets.token_hex(8), secrets.token_hex(16)
        key = base64.b64encode(os.urandom(secrets.choice([16, 32]))).decode()
        material = None if stage.server_side_encryption else SnowflakeFileEncryptionMaterial(key, id, 7)
        self._permits[id] = Permit(stage, folder, secret, material)
        details: dict[str, dict[str, Any]] = {
            "S3": {"endPoint": "s3.test", "creds": {"AWS_KEY_ID": id, "AWS_SECRET_KEY": secret, "AWS_TOKEN": id}},
            "AZURE": {
                "endPoint": "blob.azure.test",
                "storageAccount": "stages",
                "creds": {"AZURE_SAS_TOKEN": f"?sig={secret}"},
            },
            "GCS": {"endPoint": "gcs.test", "creds": {"GCS_ACCESS_TOKEN": secret}},
            "GCS_PRESIGNED": {"presignedUrl": f"{self.url}/bucket/{id}/{name}?sig={secret}", "creds": {}},
        }
        info = {
            "locationType": self.cloud.partition("_")[0],
            "location": f"bucket/{id}/",
            "region": REGION,
            **details[self.cloud],
            **self.stage_info,
        }
        keys = material and {"queryStageMasterKey": key, "queryId": id, "smkId": 7}
        return {"command": "UPLOAD", "stageInfo": info, "encryptionMaterial": keys}

    def upload(self, target: str, headers: Message, body: bytes) -> None:
        if headers["Host"] == GLOBAL_S3_HOST:
            raise HttpStatus(307, _error("TemporaryRedirect"), f"https://{REGIONAL_S3_HOST}{target}")
        if self.cloud == "S3" and "Authorization" not in headers:
            raise HttpStatus(403, _error("AccessDenied"))
        url = urlsplit(target)
        *_, id, name = unquote(url.path).split("/")
        permit = self._permits.get(id)
        if permit is None or not self._is_authorised(permit, id, target, headers, body):
            raise HttpStatus(403)
        if self.cloud == "AZURE" and "x-ms-version" not in headers and len(body) > MOST_AZURE_BYTES:
            raise HttpStatus(413, _error("RequestBodyTooLarge"))
        if self.expired_uploads:
            self.expired_uploads -= 1
            del self._permits[id]
            raise HttpStatus(
                EXPIRED_STATUS[self.cloud],
                f"<Error><Code>ExpiredToken</Code><Token-0>{permit.secret}</Token-0></Error>".encode(),
            )
        prefix = {"S3": "x-amz-meta-", "AZURE": "x-ms-meta-"}.get(self.cloud, "x-goog-meta-")
        metadata = {
            key.lower().removeprefix(prefix): value for key, value in headers.items() if key.lower().startswith(prefix)
        }
        self.uploads.append((headers["Host"], self.store(permit, name, metadata, body)))

    def store(self, permit: Permit, name: str, metadata: dict[str, str], body: bytes) -> int:
        """Puts an object in its stage, decrypted, if its digest is right. Returns its size."""
        plain = _decrypt(self._material_named_in(metadata), metadata, body) if permit.material else body
        if (
            metadata["sfcdigest" if self.cloud == "AZURE" else "sfc-digest"]
            != base64.b64encode(hashlib.sha256(plain).digest()).decode()
        ):
            raise HttpStatus(400)
        permit.stage.files[permit.folder + name] = plain
        return len(plain)

    def _material_named_in(self, metadata: dict[str, str]) -> SnowflakeFileEncryptionMaterial:
        """A driver may take its key from one PUT statement and its address from another."""
        description = json.loads(metadata.get("x-amz-matdesc") or metadata["matdesc"])
        permit = self._permits.get(description["queryId"])
        if permit is None or permit.material is None:
            raise HttpStatus(400)
        return permit.material

    def _is_authorised(self, permit: Permit, id: str, target: str, headers: Message, body: bytes) -> bool:
        if self.cloud == "GCS":
            return headers["Authorization"] == f"Bearer {permit.secret}"
        if self.cloud != "S3":
            blob = self.cloud != "AZURE" or headers["x-ms-blob-type"] == "BlockBlob"
            return blob and parse_qs(urlsplit(target).query).get("sig") == [permit.secret]
        fields = dict(field.strip().split("=") for field in headers["Authorization"].partition(" ")[2].split(","))
        signed = {name: headers[name] for name in fields["SignedHeaders"].split(";")}
        request = AWSRequest("PUT", f"https://{headers['Host']}{target}", signed, body)
        request.context["timestamp"] = headers["x-amz-date"]
        signer = S3SigV4Auth(Credentials(id, permit.secret, id), "s3", REGION)
        signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
        all_signed = all(name.lower() in signed for name in headers if name.lower().startswith("x-amz-"))
        whole = (
            headers["x-amz-content-sha256"] == hashlib.sha256(body).hexdigest()
            and headers["x-amz-security-token"] == id
        )
        return bool(all_signed and whole and fields["Signature"] == signature)


def _error(code: str) -> bytes:
    return f"<Error><Code>{code}</Code></Error>".encode()


def _decrypt(material: SnowflakeFileEncryptionMaterial, metadata: dict[str, str], body: bytes) -> bytes:
    if "x-amz-key" in metadata:
        key, iv, description = (metadata[f"x-amz-{part}"] for part in ("key", "iv", "matdesc"))
    else:
        envelope, description = json.loads(metadata["encryptiondata"]), metadata["matdesc"]
        key, iv = envelope["WrappedContentKey"]["EncryptedKey"], envelope["ContentEncryptionIV"]
    bits = str(8 * len(base64.b64decode(material.query_stage_master_key)))
    if json.loads(description) != {"queryId": material.query_id, "smkId": "7", "keySize": bits}:
        raise HttpStatus(400)
    plain = io.BytesIO()
    SnowflakeEncryptionUtil.decrypt_stream(EncryptionMetadata(key, iv, description), material, io.BytesIO(body), plain)
    return plain.getvalue()

"""The credentials that botocore finds for S3, and the signatures made with them."""

import hmac
import os
import threading
import time
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from arrayfs.core.base.errors import Denied
from arrayfs.core.stores.backend import Signer

_DAY = 86_400
_PORTS = {"http": ":80", "https": ":443"}


class AwsLogin:
    """Finds credentials at the first request, so that the search runs under its deadline."""

    def __init__(self, subject: str, key_file: str | None) -> None:
        self._subject = subject
        self._key_file = key_file
        self._lock = threading.Lock()
        self._credentials: Any = None

    def sign(self, method: str, url: str, headers: dict[str, str], region: str) -> dict[str, str]:
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest

        request = AWSRequest(method, url, {**headers, "Host": _host(url)})
        if method in ("PUT", "POST"):  # The body is streamed, and Content-MD5 vouches for it.
            request.context["client_config"] = SimpleNamespace(
                s3={"payload_signing_enabled": False}
            )
        S3SigV4Auth(self._keys(), "s3", region).add_auth(request)
        return dict(request.headers.items())

    def signer(self, url: str, region: str, now: int) -> Signer:
        """For the executor, since botocore takes too long to sign for each chunk."""
        keys = self._keys()
        scope = time.strftime("%Y%m%d", time.gmtime(now)), region, "s3", "aws4_request"
        key = f"AWS4{keys.secret_key}".encode()
        for part in scope:
            key = hmac.digest(key, part.encode(), "sha256")
        last_second = now - now % _DAY + _DAY - 1
        return Signer(
            keys.access_key, "/".join(scope), _host(url), keys.token or "", key, last_second
        )

    def _keys(self) -> Any:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            with self._lock:
                self._credentials = self._credentials or self._find()
            return self._credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            # We show only the kind of error, because a parser's message may quote a secret.
            raise Denied(
                f"{self._subject}: cannot load the credentials ({type(error).__name__})"
            ) from error

    def _find(self) -> Any:
        from botocore.credentials import SharedCredentialProvider
        from botocore.session import Session

        if self._key_file:
            profile = os.environ.get("AWS_PROFILE", "default")
            found = SharedCredentialProvider(self._key_file, profile).load()
            problem = f"no credentials for the profile {profile} in {self._key_file}"
        else:
            found = Session().get_credentials()
            problem = (
                "no credentials found: run `aws configure`, give --credentials FILE, "
                "or use --anonymous for a public bucket"
            )
        if found is None:
            raise Denied(f"{self._subject}: {problem}")
        return found


def _host(url: str) -> str:
    """The header is signed, so it must not be left to libcurl."""
    parts = urlsplit(url)
    return parts.netloc.rpartition("@")[2].lower().removesuffix(_PORTS[parts.scheme])

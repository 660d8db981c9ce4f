"""Objects in S3 or Google Cloud Storage, through TensorStore."""

import configparser
import functools
import math
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorstore

from resilient.protocol import limits
from resilient.store.driver import Chunk, Lasting, Passing

Names = list[str]

# A request that takes longer is made again, since a connection can die with no word.
_SLOWEST_BYTES_PER_SECOND = 2e5
_ABSENT = b"\x02"  # TensorStore's generation of an object that doesn't exist
_NO_RETRIES = {"max_retries": 0}  # TensorStore's own would go on for 15 minutes.
_PAGE = 1000
_SECRETS = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
_PASSING_CLIENT_ERRORS = re.compile("RequestTimeout|SlowDown|IncompleteBody")

# A write is copied, and malloc keeps that memory for each thread that has made one. So one thread
# begins all large writes.
_copier = ThreadPoolExecutor(1, "resilient-upload")
_LARGE = 1 << 20


class _TooShort(Exception):
    """The object ends before the range that was asked for."""


class Bucket:
    def __init__(self, spec: dict[str, Any]) -> None:
        self._spec = spec
        self._has_answered = False

    def writes_at_once(self, copies: int, urgent: bool) -> int:
        return min(max(copies, 2), 16 if urgent else 4)

    @functools.cached_property
    def _store(self) -> Any:
        try:
            return _await(tensorstore.KvStore.open(self._spec), limits.REQUEST)
        except ValueError as error:
            raise Lasting(_cause(error)) from None

    def _request(self, send: Callable[[Any], Any], size: int = 0) -> Any:
        limit = limits.REQUEST + size / _SLOWEST_BYTES_PER_SECOND
        try:
            result = _await(send(self._store), limit)
            self._has_answered = True
            return result
        except ValueError as error:
            if not self._has_answered:  # TensorStore remembers a failure to learn the region.
                vars(self).pop("_store", None)
            raise _sorted(error) from None  # The original may quote credentials.

    def _range(self, name: str, span: slice | None, size: int) -> bytes | None:
        found = self._request(lambda store: store.read(name, byte_range=span), size)
        if found.state == "value":
            return found.value
        # A proxy may answer 404 while its server is away, which must not pass for damage.
        if found.state != "missing" or name in Bucket.list(self, name):
            raise Passing("the server has the object, but did not send it")
        return None

    def read(self, name: str, most: int) -> bytes | None:
        # TensorStore tells no sizes, and takes a range that reaches past the end for an error.
        try:
            return self._range(name, slice(most, most + 1), 0) and self._range(
                name, slice(-most, None), most
            )
        except _TooShort:
            return self._range(name, None, min(most, 16 << 20))

    def read_into(self, name: str, offset: int, buffer: Chunk) -> bool:
        try:
            content = self._range(name, slice(offset, offset + len(buffer)), len(buffer))
        except _TooShort:
            return False
        if content is not None:
            memoryview(buffer)[:] = content
        return content is not None

    def create(self, name: str, chunks: Sequence[Chunk], durable: bool) -> bool:
        def send(store: Any) -> Any:
            return store.write(name, b"".join(chunks), if_equal=_ABSENT)

        size = sum(map(len, chunks))
        if size < _LARGE:
            return bool(self._request(send, size).generation)
        return bool(self._request(lambda s: _copier.submit(send, s).result(), size).generation)

    def list(self, prefix: str) -> list[str]:
        return self._between(prefix, _after(prefix))

    def _between(self, first: str, end: str) -> Names:
        span = tensorstore.KvStore.KeyRange(first, end)
        keys = self._request(lambda store: store.list(span), 16 << 20)
        # Some tools mark a folder with an empty object.
        return [key.decode(errors="replace") for key in keys if not key.endswith(b"/")]

    def delete(self, name: str) -> None:
        self._request(lambda store: store.write(name, None))

    def is_link(self, folder: str) -> bool:
        return False

    def free_bytes(self) -> float:
        return math.inf


class S3(Bucket):
    def __init__(self, bucket: str, path: str) -> None:
        env, profile = os.environ, _aws_profile()
        settings = {
            "endpoint": env.get("AWS_ENDPOINT_URL_S3")
            or env.get("AWS_ENDPOINT_URL")
            or profile.get("endpoint_url"),
            "aws_region": env.get("AWS_REGION")
            or env.get("AWS_DEFAULT_REGION")
            or profile.get("region"),
            # The default finds these too, but logs errors about a missing ~/.aws on the way.
            "aws_credentials": env.get("AWS_ACCESS_KEY_ID") and {"type": "environment"},
        }
        if isinstance(endpoint := settings["endpoint"], str):
            if not re.fullmatch(r"https?://[^@\s]+", endpoint):
                raise Lasting("the endpoint must look like https://host:9000, with no password")
            settings["endpoint"] = endpoint.rstrip("/")
        super().__init__(
            {"driver": "s3", "bucket": bucket, "path": path, "use_conditional_write": True}
            | {"context": {"s3_request_retries": _NO_RETRIES}}
            | {name: value for name, value in settings.items() if value}
        )

    def create(self, name: str, chunks: Sequence[Chunk], durable: bool) -> bool:
        made = super().create(name, chunks, durable)
        if not made:
            self.list(name)  # TensorStore says the same of a missing bucket, but a listing raises.
        return made


class GoogleCloudStorage(Bucket):
    def __init__(self, bucket: str, path: str) -> None:
        context = {"gcs_request_retries": _NO_RETRIES}
        super().__init__({"driver": "gcs", "bucket": bucket, "path": path, "context": context})
        self._created: dict[str, float] = {}  # the names written in the last second, and when
        self._witness = ""  # the first name that we made, unless we have deleted it

    def create(self, name: str, chunks: Sequence[Chunk], durable: bool) -> bool:
        made = super().create(name, chunks, durable)
        now = time.monotonic()
        for old, when in [*self._created.items()]:
            if when < now - 1:
                self._created.pop(old, None)
        self._created[name] = now
        self._witness = self._witness or name
        return made

    def delete(self, name: str) -> None:
        # Google allows one write a second to a name.
        time.sleep(max(self._created.get(name, -1) + 1 - time.monotonic(), 0))
        super().delete(name)
        if name == self._witness:
            self._witness = ""

    def list(self, prefix: str) -> list[str]:
        names = super().list(prefix)
        if len(names) % _PAGE:
            return names
        # TensorStore takes a refused page for an empty last one.
        if names or not (witness := self._witness):
            self.read(f"{prefix}.", 1)  # A refused read does raise.
            return max(names, super().list(prefix), key=len)
        # A listing that reaches as far as a name of ours can't be empty.
        wider = self._between(min(prefix, witness), max(_after(prefix), _after(witness)))
        if not wider:
            raise Lasting("the listing was refused, or the run directory has been removed")
        return [name for name in wider if name.startswith(prefix)]


def _after(prefix: str) -> str:
    """The first name that sorts after all that begin with `prefix`."""
    return prefix[:-1] + chr(ord(prefix[-1]) + 1)


def _await(future: Any, seconds: float) -> Any:
    """Waits outside TensorStore: a thread that leaves it as Python exits aborts the process."""
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    if not done.wait(seconds):
        future.cancel()
        raise Passing(f"no answer in {seconds:.0f} s")
    return future.result()


def _aws_profile() -> dict[str, str]:
    """TensorStore takes credentials from the profile, but not its endpoint."""
    name = os.environ.get("AWS_PROFILE") or "default"
    path = os.path.expanduser(os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config")
    config = configparser.RawConfigParser(strict=False)
    try:
        config.read(path, encoding="utf-8-sig")
    except (configparser.Error, UnicodeError):  # Its message would quote the file.
        raise Lasting(f"{path} is not a valid AWS configuration") from None
    return next((dict(config[s]) for s in (f"profile {name}", name) if s in config), {})


def _sorted(error: ValueError) -> Exception:
    text = str(error)
    found = re.search(r"\[http_response_code='(\d+)'\]", text)
    status = int(found[1]) if found else 0
    if status == 416 or (not status and text.startswith("OUT_OF_RANGE")):
        return _TooShort()
    cause = _cause(error) + (f" (HTTP {status})" if status else "")
    if status == 404 and "bucket" not in cause.lower():  # A proxy's, not the server's.
        return Passing(cause)
    if status:
        refused = status == 507 or status == 501 or (status < 500 and status not in (408, 409, 429))
        return (Lasting if refused and not _PASSING_CLIENT_ERRORS.search(text) else Passing)(cause)
    refusals = "INVALID_ARGUMENT", "PERMISSION_DENIED", "UNAUTHENTICATED", "NOT_FOUND"
    return (Lasting if text.startswith(refusals) or "certificate" in text else Passing)(cause)


def _cause(error: ValueError) -> str:
    """The server's reason, less the body of its answer, which may quote a key or a token."""
    text = re.split(r" \[(?:[\w -]+)='|\n", str(error))[0]
    text = re.sub(r"^[A-Z_]+: (All \d+ retry attempts failed: )?", "", text)
    for secret in filter(None, map(os.environ.get, _SECRETS)):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "...", text)
    return text[:300]

"""Transit on S3 or in a folder, through obstore."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from handoff_mq.concurrency.threads import offload
from handoff_mq.errors import ConfigError, StoreUnavailable
from handoff_mq.remote.transit.port import Location
from handoff_mq.settings import redact, unwrapped

try:
    from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
    from obstore.store import LocalStore, S3Store
except ImportError:
    raise ConfigError("an s3:// or file:// transit needs obstore; install handoff-mq[s3]") from None


_AT_ONCE = 16
_ENDPOINT_PARAMETERS = ("endpoint", "endpoint_url", "aws_endpoint", "aws_endpoint_url")
_S3_ENDPOINT = "aws_endpoint_url_s3"
_MISTAKES = (
    *("NoSuchBucket", "AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch"),
    "403 Forbidden",  # obstore has no error class for a listing that is refused.
)


class ObjectTransit:
    """Keeps each copy as one S3 object, at `<namespace>/<service>/<name>`."""

    def __init__(self, url: str, namespace: str) -> None:
        self._where = f"the transit at {redact(url)}"
        self._namespace = namespace
        self._slots = asyncio.Semaphore(_AT_ONCE)
        try:
            self._store = self._open(url)
        except (BaseError, OSError, ValueError) as error:
            raise ConfigError(f"{self._where} cannot be used: {_brief(error)}") from None

    def _open(self, url: str) -> LocalStore | S3Store:
        parts = urlsplit(url)
        if ":" in parts.netloc.rpartition("@")[2] and "@" in url.partition(parts.netloc)[2]:
            raise ValueError("write / ? and # in the secret key as %2F, %3F and %23")
        if not parts.hostname:
            raise ValueError("it names no bucket")
        options: Any = {key.lower(): value for key, value in parse_qsl(parts.query)}
        if parts.username:
            options["access_key_id"] = unquote(parts.username)
            options["secret_access_key"] = unquote(parts.password or "")
        if endpoint := _endpoint(options):
            options[_S3_ENDPOINT] = endpoint  # obstore prefers this to every other spelling.
        return S3Store(
            parts.hostname,
            prefix=parts.path.strip("/") or None,
            config=options,
            client_options={"allow_http": endpoint.startswith("http://")},
            retry_config={"max_retries": 1, "retry_timeout": timedelta(seconds=10)},
        )

    def _path(self, *names: str) -> str:
        return "/".join((self._namespace, *names))

    @asynccontextmanager
    async def _request(self) -> AsyncIterator[None]:
        """Limit how many requests run at once, and translate their errors.

        If the object or its folder is missing, the block ends early and the code after it runs.
        """
        try:
            async with self._slots:
                yield
        except (BaseError, OSError) as error:
            mistake = next((name for name in _MISTAKES if name in str(error)), None)
            if mistake or isinstance(error, PermissionDeniedError | UnauthenticatedError):
                raise ConfigError(f"{self._where} refused: {mistake or _brief(error)}") from None
            if not isinstance(error, FileNotFoundError):
                raise StoreUnavailable(f"{self._where} is unavailable: {_brief(error)}") from None

    async def put(self, copies: Mapping[Location, bytes]) -> None:
        async def put(location: Location) -> None:
            async with self._request():
                # A multipart upload that is cut off would leave pieces that no listing shows.
                await self._store.put_async(
                    self._path(*location), copies[location], use_multipart=False
                )
                return
            raise StoreUnavailable(f"{self._where} lost its folder during a write")

        await asyncio.gather(*map(put, copies))

    async def get(self, wanted: Sequence[tuple[Location, int]]) -> list[bytes | None]:
        async def get(location: Location, most: int) -> bytes | None:
            async with self._request():
                found = await self._store.get_async(self._path(*location))
                if found.meta["size"] <= most:
                    return bytes(await found.bytes_async())
            return None

        return await asyncio.gather(*(get(location, most) for location, most in wanted))

    async def names(self, service: str) -> list[str]:
        async with self._request():
            found = await self._store.list(self._path(service)).collect_async()
            return [item["path"].rpartition("/")[2] for item in found]
        return []

    async def delete(self, service: str, names: Sequence[str]) -> None:
        async with self._request():
            await self._store.delete_async([self._path(service, name) for name in names])

    async def close(self) -> None:
        """obstore closes its connections when the store is dropped."""


class FolderTransit(ObjectTransit):
    """Keeps each copy as a file, in a folder that both services reach.

    obstore writes `NAME#1` and then renames it, and will neither list nor delete such a file that a
    crash has left. So this class lists and deletes files by itself.
    """

    def _open(self, url: str) -> LocalStore:
        self._root = Path(unquote(urlsplit(url).path))
        return LocalStore(self._root, mkdir=True)

    async def names(self, service: str) -> list[str]:
        async with self._request():
            return await offload(lambda: os.listdir(self._root / self._path(service)))
        return []

    async def delete(self, service: str, names: Sequence[str]) -> None:
        def unlink() -> None:
            for name in names:
                (self._root / self._path(service, name)).unlink(missing_ok=True)

        async with self._request():
            await offload(unlink)


def _endpoint(options: Mapping[str, str]) -> str:
    """The endpoint that applies, in obstore's order of precedence. It is empty for AWS itself."""
    sources = [(options, _S3_ENDPOINT), (os.environ, "AWS_ENDPOINT_URL_S3")]
    sources += [(options, name) for name in _ENDPOINT_PARAMETERS]
    sources += [(os.environ, "AWS_ENDPOINT_URL"), (os.environ, "AWS_ENDPOINT")]
    given = {name: url for source, name in sources if (url := unwrapped(source.get(name, "")))}
    if not given:
        # obstore would take an empty variable for the endpoint, and no request would succeed.
        if empty := next((name for source, name in sources if name in source), None):
            raise ValueError(f"{empty} is empty; give it a URL, or unset it")
        return ""
    name, url = next(iter(given.items()))
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in url or " " in url:
        raise ValueError(f"{name} must be http://host or https://host, with no credentials")
    if name.isupper() and any(given.get(other, url) != url for other in _ENDPOINT_PARAMETERS):
        raise ValueError(f"{name} names another endpoint than the URL; remove one of the two")
    return parts.geturl()


def _brief(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]

"""Store each part of a file as its own object, named FILE_ID/START.

Multipart uploads are not used: what a killed writer leaves of one can't be listed or deleted, and
an outage would lose all of it.
"""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from queue_service.settings import object_store
from queue_service.settings.files import FileSettings
from queue_service.storage.outages import OtherStoreError, StorageUnavailableError

if TYPE_CHECKING:
    from obstore.store import ObjectStore

DEADLINE_SECONDS = 30


class Bucket:
    """An object store that holds parts of files. Every call has a deadline."""

    def __init__(self, url: str, options: dict[str, str]) -> None:
        self.url = url
        self._options = options

    @cached_property
    def _client(self) -> "ObjectStore":
        return object_store.open_client(self.url, self._options)

    async def put(self, file_id: str, start: int, data: bytes) -> None:
        async with self._deadline():
            await self._client.put_async(_key(file_id, start), data, use_multipart=False)

    async def get(self, file_id: str, start: int) -> bytes | None:
        async with self._deadline():
            with suppress(FileNotFoundError):
                found = await self._client.get_async(_key(file_id, start))
                return bytes(await found.bytes_async())
        return None

    async def delete(self, file_id: str, starts: list[int]) -> None:
        async with self._deadline():
            deletions = [self._client.delete_async(_key(file_id, start)) for start in starts]
            for outcome in await asyncio.gather(*deletions, return_exceptions=True):
                if outcome is not None and not isinstance(outcome, FileNotFoundError):
                    raise outcome

    async def clean_up(self, file_id: str) -> None:
        """Remove what is left of a file once its parts are deleted."""

    @asynccontextmanager
    async def _deadline(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                yield
        except TimeoutError:
            message = f"The object store {self.url} did not answer within {DEADLINE_SECONDS} s"
            raise StorageUnavailableError(message) from None
        except Exception as error:  # obstore's errors have no common base.
            cause = object_store.cause_of(error, self._options)
            message = f"The object store {self.url} is unavailable: {cause}"
            raise StorageUnavailableError(message) from None


class Folder(Bucket):
    """A local folder as a bucket. It adds the fsync and the cleanup that obstore omits."""

    def __init__(self, url: str) -> None:
        super().__init__(url, {})
        self._root = Path(unquote(url.removeprefix("file://")))

    async def put(self, file_id: str, start: int, data: bytes) -> None:
        async with self._deadline():
            await asyncio.to_thread(self._root.mkdir, parents=True, exist_ok=True)
        await super().put(file_id, start, data)
        async with self._deadline():
            path = self._root / _key(file_id, start)
            await asyncio.to_thread(_flush, path, path.parent, self._root)

    async def clean_up(self, file_id: str) -> None:
        async with self._deadline():
            with suppress(FileNotFoundError):
                await asyncio.to_thread(shutil.rmtree, self._root / file_id)


class Buckets:
    """The configured bucket, and earlier ones that may still hold files."""

    def __init__(self, settings: FileSettings) -> None:
        self._settings = settings
        self._known: dict[str, Bucket] = {}

    @property
    def current(self) -> Bucket | None:
        return self.at(self._settings.url) if self._settings.url else None

    def at(self, url: str) -> Bucket:
        if url not in self._known:
            self._known[url] = self._open(url)
        return self._known[url]

    def _open(self, url: str) -> Bucket:
        scheme = url.partition(":")[0]
        if scheme == "file":
            return Folder(url)
        if not (self._settings.url or "").startswith(f"{scheme}:"):
            raise OtherStoreError(f"A file is in {url}, but files.url is not a {scheme}:// URL")
        return Bucket(url, self._settings.revealed_options)


def _key(file_id: str, start: int) -> str:
    return f"{file_id}/{start:012d}"


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

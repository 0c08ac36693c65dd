"""A folder of files, on this machine or in a bucket."""

import os
import posixpath
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.rows.table import require

_URL = re.compile(r"([a-z][a-z0-9+]+)://([^/]*)/?(.*)", re.DOTALL)
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
}
_CHUNK_BYTES = 8 << 20
_MAX_CHUNKS = 9000
"""An upload may have 10,000."""
_MAX_CAUSE = 300


class File(NamedTuple):
    """A file in a folder."""

    name: str
    """Its path within the folder, with slashes."""
    size: int
    version: str | None


class Folder(Protocol):
    """What a job does with a folder. One that doesn't exist has no files."""

    def files(self, depth: int | None) -> Iterator[File]:
        """List the files, at least down to a depth at which 1 means no subfolders."""

    def fetch(self, file: File, temp: Path) -> Path:
        """The file's path on this machine. If it has to be downloaded, that is below `temp`."""

    def put(self, name: str, source: Path) -> None:
        """Store a temporary file under this name."""

    def copy(self, name: str, target: str) -> None:
        """Copy a file to a path or URL of the same kind as this folder's."""

    def delete(self, name: str) -> None: ...


class LocalFolder:
    """A folder on this machine."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def files(self, depth: int | None) -> Iterator[File]:
        return self._walk(self._path, "", depth) if self._path.is_dir() else iter(())

    def fetch(self, file: File, temp: Path) -> Path:
        return self._path / file.name

    def put(self, name: str, source: Path) -> None:
        self._path.mkdir(exist_ok=True)
        shutil.move(source, self._path / name)

    def copy(self, name: str, target: str) -> None:
        Path(target).parent.mkdir(exist_ok=True)
        shutil.copy2(self._path / name, target)

    def delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)

    def _walk(self, folder: Path, prefix: str, depth: int | None) -> Iterator[File]:
        for path in folder.iterdir():
            if path.is_file():
                status = path.stat()
                yield File(prefix + path.name, status.st_size, str(status.st_mtime_ns))
            elif path.is_dir() and depth != 1 and not _leads_back(path):
                yield from self._walk(path, f"{prefix}{path.name}/", depth and depth - 1)


def _leads_back(folder: Path) -> bool:
    return folder.is_symlink() and any(map(folder.samefile, folder.absolute().parents))


class BucketFolder:
    """The objects below a prefix on S3 or Google Cloud Storage, set up by the environment."""

    def __init__(self, url: str) -> None:
        scheme, bucket, prefix = _split(url)
        require(f"{url} is in a bucket", "cloud", "obstore")
        from obstore.store import from_url

        self._url, self._scheme = url, scheme
        self._prefix = prefix and f"{prefix.rstrip('/')}/"
        retries: Any = {"max_retries": 5, "retry_timeout": timedelta(minutes=1)}
        # By default, a whole download must end within 30 seconds.
        options: Any = {"timeout": timedelta(days=1), "read_timeout": timedelta(minutes=5)}
        options["allow_http"] = True  # This matters only if the environment names such an endpoint.
        with self._trying("open", ""):
            self._store = from_url(
                f"{scheme}://{bucket}", client_options=options, retry_config=retries
            )

    def files(self, depth: int | None) -> Iterator[File]:
        with self._trying("list", ""):
            if depth == 1:
                found = iter(self._store.list_with_delimiter(self._prefix or None)["objects"])
            else:
                found = chain.from_iterable(self._store.list(self._prefix or None))
            # A console makes a folder by storing an empty object under the folder's own name.
            yield from (self._file(each) for each in found if each["path"].startswith(self._prefix))

    def find(self, name: str) -> File | None:
        with self._trying("read", name), suppress(FileNotFoundError):
            return self._file(self._store.head(self._prefix + name))
        return None

    def fetch(self, file: File, temp: Path) -> Path:
        path = temp / file.name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as copy:
            copy.writelines(self._chunks(file.name))
        return path

    def put(self, name: str, source: Path) -> None:
        size = max(_CHUNK_BYTES, source.stat().st_size // _MAX_CHUNKS)
        with self._trying("write", name):
            self._store.put(self._prefix + name, source, chunk_size=size, max_concurrency=4)

    def copy(self, name: str, target: str) -> None:
        with self._trying("copy", name):
            self._store.copy(self._prefix + name, _split(target)[2])

    def delete(self, name: str) -> None:
        with self._trying("delete", name), suppress(FileNotFoundError):
            self._store.delete(self._prefix + name)

    def _chunks(self, name: str) -> Iterator[Any]:
        with self._trying("read", name):
            yield from self._store.get(self._prefix + name).stream(_CHUNK_BYTES)

    def _file(self, found: Any) -> File:
        return File(found["path"].removeprefix(self._prefix), found["size"], found["e_tag"])

    @contextmanager
    def _trying(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # obstore's errors have no common base.
            raise JobError(
                f"Can't {verb} {posixpath.join(self._url, name)}: {_cause_of(error)}. "
                f"Check the name, and the credentials in {_CREDENTIALS[self._scheme]}."
            ) from None


def _cause_of(error: Exception) -> str:
    """Leave out the reply's body, apart from its code, since it may quote the credentials."""
    text = str(error)
    code = re.search(r"<Code>(\w+)</Code>", text)
    cause = re.sub(r"\?\S+", "", re.split(r"[<{\n]", text)[0])[:_MAX_CAUSE].rstrip(".: ")
    return f"{cause} ({code[1]})" if code else cause or type(error).__name__


def is_url(location: str | os.PathLike[str]) -> bool:
    return bool(_URL.fullmatch(os.fspath(location)))


def folder_at(location: str) -> Folder:
    return BucketFolder(location) if is_url(location) else LocalFolder(Path(location))


def split_name(location: str) -> tuple[str, str]:
    """Split into a folder and a name. The name is empty after a final slash, or for a bucket."""
    if is_url(location) and not _split(location)[2]:
        return location.rstrip("/"), ""
    return os.path.split(location)


def _split(url: str) -> tuple[str, str, str]:
    match = _URL.fullmatch(url)
    assert match
    scheme, bucket, key = match.groups()
    if scheme not in _CREDENTIALS:
        raise JobError(
            f"Only s3:// and gs:// URLs can be read or written, and not {scheme}://. "
            "Download the input, or pipe it in and give - as FILE."
        )
    if not bucket or "@" in bucket or ":" in bucket:
        raise JobError(
            f"A URL must be {scheme}://BUCKET/PATH. Credentials go in {_CREDENTIALS[scheme]}."
        )
    return scheme, bucket, key

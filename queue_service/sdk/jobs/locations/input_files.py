"""Find the files that a job's input names, and bring them to this machine."""

import posixpath
import shutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.locations.folders import (
    BucketFolder,
    File,
    Folder,
    folder_at,
    is_url,
    split_name,
)
from queue_service.sdk.jobs.locations.globs import Glob, natural_order
from queue_service.sdk.jobs.rows.table import format_from_suffix

_AT_ONCE = 8


class InputFiles:
    """The input's files, in order. Each is downloaded only when it is about to be read."""

    def __init__(
        self, names: list[str], fetch: Callable[[str], Path], glob: Glob | None = None
    ) -> None:
        self.names = names
        self.glob = glob
        """What chose the files, unless the input names a single one."""
        self.empty: list[str] = []
        """The tables that were chosen but have no bytes."""
        self._fetch = fetch
        self._paths: list[Path] = []

    @classmethod
    def single(cls, path: Path) -> "InputFiles":
        return cls([path.name], lambda _: path)

    @property
    def first(self) -> Path:
        return next(iter(self))[1]

    @property
    def root(self) -> Path:
        """The folder on this machine that has the files."""
        return self.first.parents[self.names[0].count("/")]

    def __iter__(self) -> Iterator[tuple[str, Path]]:
        for index, name in enumerate(self.names):
            if index == len(self._paths):
                # Start with few, since --limit may need no more.
                names = self.names[index : index + min(max(index, 1), _AT_ONCE)]
                with ThreadPoolExecutor(len(names)) as pool:
                    self._paths += list(pool.map(self._fetch, names))
            yield name, self._paths[index]


def find_files(location: str, temp: Path, say: Callable[[str], None]) -> InputFiles:
    """Find the files. Downloads and the copy of a pipe go in the folder `temp`."""
    if is_url(location):
        return _in_bucket(location, temp, say)
    path = Path(location)
    if location == "-" or (path.exists() and not (path.is_file() or path.is_dir())):
        return InputFiles.single(_copy_of_pipe(path, temp))
    if path.is_file():
        return InputFiles.single(path)
    if glob := Glob(location) if path.is_dir() else Glob.parse(location):
        folder = folder_at(glob.folder)
        return _input_of(folder, _chosen(location, folder, glob), temp, glob)
    raise JobError(f"There is no file {location}. With -o, the argument names a file.")


def _in_bucket(url: str, temp: Path, say: Callable[[str], None]) -> InputFiles:
    parent, name = split_name(url)
    glob = Glob.parse(url)
    if glob and not split_name(glob.folder)[0].partition("://")[2]:
        raise JobError(f"{url}: A bucket's name can't be a glob.")
    folder = BucketFolder(glob.folder if glob else parent)
    if not glob and name and (file := folder.find(name)) and file.size:
        files = [file]
    else:
        glob = glob or Glob(url)
        folder = BucketFolder(glob.folder)
        files = _chosen(url, folder, glob)
    count = "1 file" if len(files) == 1 else f"{len(files):,} files"
    say(f"Reading {count} of {sum(file.size for file in files) / 1e6:,.1f} MB from {url}.")
    return _input_of(folder, files, temp, glob)


def _input_of(folder: Folder, files: list[File], temp: Path, glob: Glob | None) -> InputFiles:
    by_name = {file.name: file for file in files if file.size}
    found = InputFiles(list(by_name), lambda name: folder.fetch(by_name[name], temp), glob)
    empty = (file.name for file in files if not file.size)
    found.empty = [name for name in empty if format_from_suffix(Path(name))]
    return found


def _chosen(location: str, folder: Folder, glob: Glob) -> list[File]:
    files = list(folder.files(glob.depth))
    if not glob.pattern and any(map(_is_table_log, (file.name for file in files))):
        raise JobError(
            f"{location} is a Delta, Iceberg or Hudi table, whose files include deleted rows. "
            "Export it as Parquet."
        )
    chosen = [file for file in files if glob.matches(file.name)]
    if any(file.size for file in chosen):
        return sorted(chosen, key=lambda file: natural_order(file.name))
    if glob.pattern:
        raise JobError(f"No file with content matches {location}.")
    if chosen or not files:
        raise JobError(f"There is no file with content at {location}.")
    raise JobError(
        f"{location} is a folder with no file of Parquet, JSON lines or CSV. For files with other "
        f"names, give a glob such as '{posixpath.join(location, '*')}'."
    )


def _is_table_log(name: str) -> bool:
    is_iceberg = name.startswith("metadata/") and name.endswith(".metadata.json")
    return is_iceberg or name.startswith(("_delta_log/", ".hoodie/"))


def _copy_of_pipe(path: Path, temp: Path) -> Path:
    """The input is read several times, which a pipe doesn't allow."""
    copy = temp / ("input" if str(path) == "-" else path.name)
    with sys.stdin.buffer if str(path) == "-" else path.open("rb") as pipe, copy.open("wb") as file:
        shutil.copyfileobj(pipe, file)
    return copy

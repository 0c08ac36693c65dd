"""Check the file store. Nothing is written, so a bucket's write permission isn't tested."""

import asyncio
import os
from pathlib import Path
from urllib.parse import unquote

from queue_service.settings import object_store
from queue_service.settings.files import FileSettings
from queue_service.tools.doctor.findings import Finding, Findings, failed, ok

_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")


async def check_files(settings: FileSettings) -> Findings:
    if settings.url is None:
        yield ok("files", "Files are kept in Postgres.")
    elif settings.url.startswith("file://"):
        yield await asyncio.to_thread(_check_folder, Path(unquote(settings.url[len("file://") :])))
    else:
        yield await _check_bucket(settings.url, settings.revealed_options)


def _check_folder(folder: Path) -> Finding:
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    if not nearest.is_dir() or not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        remedy = "Mount it for this user, or change files.url."
        return failed("files", f"{nearest} is not a folder that this user can write.", remedy)
    state = "can be written" if nearest == folder else "will be made at the first upload"
    return ok("files", f"{folder} {state}. The API and the workers must all share it.")


async def _check_bucket(url: str, options: dict[str, str]) -> Finding:
    try:
        await object_store.open_client(url, options).get_async("doctor/no-such-object")
    except FileNotFoundError as error:
        if any(code in str(error) for code in _NO_BUCKET):
            return failed("files", f"The bucket of {url} does not exist.", "Create it.")
    except Exception as error:  # obstore's errors have no common base.
        message = f"{url} can't be read: {object_store.cause_of(error, options)}."
        return failed("files", message, "Check the endpoint and the keys in files.options.")
    return ok("files", f"{url} answers a read. Writing was not tried.")

"""Choose the kind of output that a location names."""

import os
from pathlib import Path

from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.locations.file_outputs import BucketOutput, FileOutput
from queue_service.sdk.jobs.locations.folder_output import FolderOutput
from queue_service.sdk.jobs.locations.folders import is_url, split_name
from queue_service.sdk.jobs.locations.output import Output, suffix_of
from queue_service.sdk.jobs.rows.table import format_from_suffix

__all__ = ["Output", "output_at"]


def output_at(location: str | Path | Output) -> Output:
    """The output that a user's `-o` names. This writes nothing."""
    if isinstance(location, Output):
        return location
    parent, name = split_name(text := os.path.expanduser(location))  # noqa: PTH111
    is_folder = not name or (not is_url(text) and Path(text).is_dir())
    if not text or "*" in parent or ("*" in name and name != f"*{suffix_of(name)}"):
        raise JobError(
            f"-o must name a file or a folder, and '{text}' is neither. "
            "To give the format of a folder's files, write 'out/*.parquet' or 'out/*.jsonl'."
        )
    if not is_folder and "*" not in name:
        return BucketOutput(text) if is_url(text) else FileOutput(Path(text))
    folder = (text if is_folder and name else parent) or "."
    if is_url(folder) and not split_name(folder)[1]:
        raise JobError(f"-o must name a folder in the bucket, such as {folder}/out/.")
    # Spark names a folder after the format of its files.
    has_format = format_from_suffix(Path(folder)) is not None
    return FolderOutput(folder, suffix_of(name if not is_folder else folder if has_format else ""))

"""The one error of reading and writing tables."""


class TableError(Exception):
    """A table can't be read or written. The message names the file, the cause and the fix."""

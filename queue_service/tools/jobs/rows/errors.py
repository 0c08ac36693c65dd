"""The errors of reading and writing tables."""


class TableError(Exception):
    """A table can't be read or written. The message names the file, the cause and the fix."""


class EncodingError(TableError):
    """A file's bytes are not text in the encoding that it is read in."""

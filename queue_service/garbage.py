"""Python's collector of cycles, as a process that serves wants it."""

import gc

_YOUNG_OBJECTS = 20_000


def calm() -> None:
    """Call it once the imports are done.

    By default a group of requests sets off dozens of collections, and some of them walk through all
    that the libraries have made. Requests make few cycles, so counting references frees them.
    """
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)

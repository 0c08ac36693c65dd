"""Tables as people save them, read and written a row at a time."""

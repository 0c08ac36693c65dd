"""Read, select, cancel and erase requests."""

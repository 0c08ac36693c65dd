"""The usage report: its query and reply, and the same as CSV."""

"""Jobs: send a file's or a table's rows to the service, and write answers. Start at runner.py."""

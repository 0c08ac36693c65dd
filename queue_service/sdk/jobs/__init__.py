"""`run FILE`: send a file's rows through the service and write the answers. Start at runner.py."""

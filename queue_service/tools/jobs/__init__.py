"""`run FILE`: take a file through the service, and write its answers."""

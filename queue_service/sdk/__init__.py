"""The Python client library. `operations` defines what to send, and the two clients send it."""

"""The client library. `operations` says what to send; the two clients only send it."""

"""The implementation of the commands `dev`, `doctor`, `run` and `dead-letters`."""

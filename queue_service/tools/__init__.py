"""The work behind the commands `dev`, `doctor`, `run` and `dead-letters`."""

"""The implementation of the commands `dev`, `doctor` and `dead-letters`."""

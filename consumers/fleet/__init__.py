"""Keeps Ray's actors equal to what the settings and the backlog ask for. `rounds` is the way in."""

"""Checks of a deployment, each of which says how to mend what it finds."""

"""Uploaded files and batch output files."""

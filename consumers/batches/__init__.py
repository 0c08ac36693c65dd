"""Batches: from an input file to requests, and from their results to output files."""

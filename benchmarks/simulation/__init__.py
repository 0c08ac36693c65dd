"""Replay a trace through the scheduling policy in simulated time, with no server and no I/O."""

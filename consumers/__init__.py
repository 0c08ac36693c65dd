"""The workers that move requests along, and the fleet that runs them on Ray.

The roles `intake`, `replica`, `delivery`, `batches` and `maintenance` are plain asyncio classes
that don't import each other. `actor` wraps one in a Ray actor, `fleet` decides which actors exist,
and `workers` is the process that runs the fleet.
"""

"""What moves requests along, as plain asyncio classes, and the fleet that runs them on Ray."""

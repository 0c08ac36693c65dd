"""What operators see of the service: the fleet's state, its history, and metrics."""

"""What operators see of the service: the fleet, its history, and metrics."""

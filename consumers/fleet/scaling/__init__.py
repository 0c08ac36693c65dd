"""How many replicas each pool should have."""

"""Replicas, their leases, and the plan that they follow."""

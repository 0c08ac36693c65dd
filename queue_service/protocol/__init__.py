"""The data that the service's processes and clients exchange: requests, statuses, ids, limits."""

"""The data that the parts exchange: requests, statuses, ids and limits."""

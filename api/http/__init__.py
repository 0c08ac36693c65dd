"""HTTP plumbing that all routes share: parsing calls, sending replies and flow control."""

"""The service beside a bare client and a cache-aware router, on four simulated GPUs."""

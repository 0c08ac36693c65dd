"""The recent past of each model's queue."""

"""What an operator does with records that were not requests: list, read and replay them."""

"""The rules that a request must pass, however it arrives."""

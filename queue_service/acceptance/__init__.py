"""The rules that a request must pass, whichever way it arrives."""

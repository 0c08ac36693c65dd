"""Small general-purpose modules that import nothing else from the project."""

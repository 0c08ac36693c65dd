"""The `transformers` engine. Importing `engine` loads no torch; its `start` does."""

"""The OpenAI-compatible routes: synchronous calls, responses, files and batches."""

"""Translate OpenAI's Responses API to and from the chat API that engines serve."""

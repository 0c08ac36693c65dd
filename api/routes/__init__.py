"""The service's own REST routes. OpenAI's are in `api.openai`."""

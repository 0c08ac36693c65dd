"""The service's own REST routes, one module for each group. OpenAI's are in `api/openai/`.

CONTRIBUTING.md says how to add one.
"""

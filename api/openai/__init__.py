"""The routes that OpenAI's SDK calls."""

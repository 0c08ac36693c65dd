"""The `transformers` engine. torch is imported only when the engine starts."""

"""The `vllm` engine, which runs `vllm serve` as a child process. Start at `engine.py`."""

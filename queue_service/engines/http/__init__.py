"""The client of an OpenAI-compatible server, shared by the `openai` and `vllm` engines.

Start at `runner.run`, which runs one attempt.
"""

"""The client of an OpenAI-compatible server, which the `openai` and `vllm` engines share."""

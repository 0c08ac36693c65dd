# For the profile `gpu`. A gated model also needs HF_TOKEN in the environment of `docker compose`.
auth: keys
models:
  - name: chat
    weights: Qwen/Qwen2.5-7B-Instruct
    engine: {type: vllm, args: {max_model_len: 8192}}
    accelerator: {count: 1}

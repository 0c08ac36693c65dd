"""Sample model settings: a prompt format, and a model file in RayLLM's format."""

TAGS = {
    "system": "<s>{instruction}</s>",
    "user": "<u>{instruction}</u>",
    "assistant": "<a>{instruction}</a>",
    "trailing_assistant": "<a>",
}
RAYLLM = """\
deployment_config:
  autoscaling_config:
    min_replicas: 0
    initial_replicas: 2
    max_replicas: 6
    target_num_ongoing_requests_per_replica: 10
    smoothing_factor: 0.4
    upscale_delay_s: 0
    downscale_delay_s: 120.0
  max_concurrent_queries: 32
  ray_actor_options: {resources: {accelerator_type_l4: 0.01}}
engine_config:
  model_id: team/helper
  hf_model_id: org/weights
  type: VLLMEngine
  max_total_tokens: 1024
  engine_kwargs: {dtype: half, swap_space: 4, worker_use_ray: true, rope_theta: 500.0}
  generation:
    prompt_format:
      system: "S: {instruction}\\n"
      user: "U: {instruction}\\n"
      assistant: "A: {instruction}\\n"
      trailing_assistant: "given twice"
      trailing_assistant: "A: "
    stopping_sequences: ["U:", 7, [1, 2]]
scaling_config:
  num_workers: 2
  num_gpus_per_worker: 1
  num_cpus_per_worker: 3
  placement_strategy: STRICT_PACK
  resources_per_worker: {accelerator_type_l4: 1e-2}
"""

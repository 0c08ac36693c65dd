"""Convert RayLLM's engine arguments for current vLLM, which rejects unknown ones."""

from typing import Any

from queue_service.settings.engines import PROMPT_LOGGING_VLLM_ARGS, RESERVED_VLLM_ARGS
from queue_service.settings.parallelism import BACKEND

_REMOVED_FROM_VLLM = (
    *("worker_use_ray", "engine_use_ray", "load_s3_path", "use_np_weights", "use_dummy_weights"),
    *("disable_log_requests", "swap_space", "max_paddings", "device", "task"),
    *("max_context_len_to_capture", "max_seq_len_to_capture", "use_v2_block_manager"),
    *("tokenizer_pool_size", "tokenizer_pool_type", "tokenizer_pool_extra_config"),
    *("num_lookahead_slots", "scheduler_delay_factor", "num_scheduler_steps", "preemption_mode"),
    *("multi_step_stream_outputs", "disable_async_output_proc", "quantization_param_path"),
    *("guided_decoding_backend", "lora_extra_vocab_size", "long_lora_scaling_factors"),
    *("image_input_type", "image_token_id", "image_input_shape", "image_feature_size"),
    *("enable_prompt_adapter", "max_prompt_adapters", "max_prompt_adapter_token"),
    *("speculative_max_model_len", "speculative_disable_by_batch_size"),
    *("ngram_prompt_lookup_max", "ngram_prompt_lookup_min", "disable_mm_preprocessor_cache"),
)
_DROPPED = {*_REMOVED_FROM_VLLM, *RESERVED_VLLM_ARGS, *PROMPT_LOGGING_VLLM_ARGS, BACKEND}
_MOVED = {
    "rope_scaling": ("hf_overrides", "rope_scaling"),
    "rope_theta": ("hf_overrides", "rope_theta"),
    "speculative_model": ("speculative_config", "model"),
    "num_speculative_tokens": ("speculative_config", "num_speculative_tokens"),
    "speculative_draft_tensor_parallel_size": ("speculative_config", "draft_tensor_parallel_size"),
}


def modernise(kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arguments to pass on, and those that are dropped."""
    args = {name: value for name, value in kwargs.items() if name not in {*_DROPPED, *_MOVED}}
    for name, (parent, key) in _MOVED.items():
        if name in kwargs:
            if not isinstance(others := args.get(parent, {}), dict):
                raise ValueError(f"engine_config.engine_kwargs.{parent} must hold keys and values.")
            args[parent] = {key: kwargs[name]} | others
    return args, {name: value for name, value in kwargs.items() if name in _DROPPED}

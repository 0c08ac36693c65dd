"""LoRA adapters with random weights, which PEFT makes, and what PEFT answers with them."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM


def make_adapter(weights, folder, seed, **config):
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj", "down_proj"]}
    lora = LoraConfig(init_lora_weights=False, **options | config)
    get_peft_model(_load(weights), lora).save_pretrained(folder)
    return str(folder)


def greedy_tokens(weights, adapter, prompt, count):
    model = PeftModel.from_pretrained(_load(weights), adapter) if adapter else _load(weights)
    tokens = torch.tensor([prompt])
    with torch.inference_mode():
        for _ in range(count):
            tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], dim=1)
    return tokens[0, len(prompt) :].tolist()


def _load(weights):
    return AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32)

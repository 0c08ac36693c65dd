"""A vLLM worker that runs what the scheduler asks through transformers, a request at a time.

Its pages hold token ids, and a request's earlier tokens are read back from the blocks that vLLM
gave it. So a wrong prefix hit or block table would give a wrong answer, as it does on a device.
Every rank holds the whole model. Sampling supports only temperature, top_p, the seed and grammars.
"""

import copy
import json
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

CACHE_BLOCKS, PACED_CACHE_BLOCKS = 512, 32768
WORD = 1000
MOST_LOGPROBS = 20


class Sequence:
    def __init__(self, request):
        self.tokens = list(request.prefill_token_ids)
        self.blocks = list(request.block_ids[0]) if request.block_ids else []
        self.computed = request.num_computed_tokens
        self.sampling = request.sampling_params
        self.adapter = request.lora_request and request.lora_request.lora_int_id
        self.cache = DynamicCache()
        self.logits = None
        self.random = torch.Generator()
        self.random.seed()
        if self.sampling and self.sampling.seed is not None:
            self.random.manual_seed(self.sampling.seed)

    def sample(self):
        if self.sampling.temperature == 0:
            token = int(self.logits.argmax())
        else:
            shares = (self.logits / self.sampling.temperature).softmax(-1)
            if self.sampling.top_p < 1:
                ranked, order = shares.sort(descending=True)
                shares[order[ranked.cumsum(-1) - ranked >= self.sampling.top_p]] = 0
            token = int(shares.multinomial(1, generator=self.random))
        self.tokens.append(token)
        return token


class Worker(WorkerBase):
    def init_device(self):
        torch.set_num_threads(1)
        self.device = torch.device("cpu")
        self.embeds = self.model_config.runner_type == "pooling"
        self.sequences, self.step, self.adapted = {}, {}, {}

    def load_model(self, *, load_dummy_weights=False):
        kind = AutoModel if self.embeds else AutoModelForCausalLM
        self.model = kind.from_pretrained(self.model_config.model, dtype=torch.float32).eval()

    @torch.no_grad()
    def add_lora(self, lora_request):
        """Keep a copy of the model with the adapter merged in."""
        folder = Path(lora_request.lora_path)
        config = json.loads((folder / "adapter_config.json").read_text())
        tensors = load_file(folder / "adapter_model.safetensors")
        model = self.adapted[lora_request.lora_int_id] = copy.deepcopy(self.model)
        for name in (name for name in tensors if ".lora_A" in name):
            product = tensors[name.replace("lora_A", "lora_B")] @ tensors[name]
            weight = model.get_parameter(
                name.removeprefix("base_model.model.").replace(".lora_A", "")
            )
            weight += product * config["lora_alpha"] / config["r"]
        return True

    def get_supported_tasks(self):
        return ("embed",) if self.embeds else ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def get_kv_cache_layer_configs(self):
        if self.embeds:
            return {}
        stage = self.rank // self.parallel_config.tensor_parallel_size
        return {f"layers.{stage}.attn": FullAttentionManager.layer_config(self._page())}

    def determine_available_memory(self):
        return CACHE_BLOCKS * self._page().page_size_bytes

    def initialize_from_config(self, kv_cache_config):
        self.pages = np.full((kv_cache_config.num_blocks, self.cache_config.block_size), -1)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def reset_encoder_cache(self):
        pass

    @torch.inference_mode()
    def execute_model(self, scheduler_output):
        """Returns None where `sample_tokens` is to follow."""
        self._update(scheduler_output)
        counts = scheduler_output.num_scheduled_tokens
        self.step = {name: self.sequences[name] for name in counts}
        if self.embeds or not counts:
            vectors = [self._embed(sequence) for sequence in self.step.values()]
            return ModelRunnerOutput(req_ids=list(counts), pooler_output=vectors)
        for name, count in counts.items():
            self._advance(self.step[name], count)
        return None

    @torch.inference_mode()
    def sample_tokens(self, grammar_output):
        if grammar_output:
            names = grammar_output.structured_output_request_ids
            for name, mask in zip(names, grammar_output.grammar_bitmask, strict=False):
                logits = self.step[name].logits
                allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")[: len(logits)]
                logits[torch.from_numpy(allowed == 0)] = -torch.inf
        sequences = list(self.step.values())
        # One that is still reading its prompt gets no token.
        tokens = [[s.sample()] if s.computed == len(s.tokens) else [] for s in sequences]
        is_wanted = any(s.sampling.logprobs is not None for s in sequences)
        return ModelRunnerOutput(
            req_ids=list(self.step),
            sampled_token_ids=tokens,
            logprobs=_logprobs(sequences) if is_wanted else None,
        )

    def _page(self):
        size = self.cache_config.block_size
        return AttentionSpec(block_size=size, num_kv_heads=1, head_size=1, dtype=torch.float32)

    def _update(self, plan):
        for name in plan.finished_req_ids | (plan.preempted_req_ids or set()):
            self.sequences.pop(name, None)
        for request in plan.scheduled_new_reqs:
            self.sequences[request.req_id] = Sequence(request)
        known = plan.scheduled_cached_reqs
        for name, blocks in zip(known.req_ids, known.new_block_ids, strict=True):
            self.sequences[name].blocks += blocks[0] if blocks else []

    def _advance(self, sequence, count):
        size, start = self.pages.shape[1], sequence.computed
        for place in range(start, start + count):
            self.pages[sequence.blocks[place // size], place % size] = sequence.tokens[place]
        sequence.computed += count
        held = self.pages[sequence.blocks].ravel()
        unseen = torch.from_numpy(held[sequence.cache.get_seq_length() : sequence.computed])
        model = self.adapted[sequence.adapter] if sequence.adapter else self.model
        output = model(unseen[None], past_key_values=sequence.cache, logits_to_keep=1)
        sequence.logits = output.logits[0, -1]

    def _embed(self, sequence):
        states = self.model(torch.tensor([sequence.tokens])).last_hidden_state[0]
        return torch.nn.functional.normalize(states.mean(0), dim=0)


class PacedWorker(Worker):
    """For timing. As on a device, a step leaves the cores free, and lasts as long for any batch."""

    def load_model(self, *, load_dummy_weights=False):
        pass

    def determine_available_memory(self):
        return PACED_CACHE_BLOCKS * self._page().page_size_bytes

    def _advance(self, sequence, count):
        sequence.computed += count

    def sample_tokens(self, grammar_output):
        time.sleep(self.vllm_config.additional_config["step_seconds"])
        tokens = [[WORD] if s.computed == len(s.tokens) else [] for s in self.step.values()]
        for sequence, new in zip(self.step.values(), tokens, strict=True):
            sequence.tokens += new
        return ModelRunnerOutput(req_ids=list(self.step), sampled_token_ids=tokens)


def _logprobs(sequences):
    """For each: its newest token, and then the likeliest ones."""
    figures = torch.stack([sequence.logits for sequence in sequences]).log_softmax(-1)
    newest = torch.tensor([sequence.tokens[-1:] for sequence in sequences])
    tokens = torch.cat([newest, figures.topk(MOST_LOGPROBS).indices], dim=1)
    ranks = (figures >= figures.gather(1, newest)).sum(1)
    return LogprobsLists(tokens.numpy(), figures.gather(1, tokens).numpy(), ranks.numpy())

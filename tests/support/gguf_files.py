"""The test models as GGUF files, in float32, kept in the user's cache."""

import json
import re

import gguf
from safetensors import safe_open

from benchmarks.debian import cached
from tests.support.attempts import CHAT_WEIGHTS, EMBEDDING_WEIGHTS, RERANKING_WEIGHTS, downloaded

_CLASSIFIER = {"pooler.dense": "cls", "classifier": "cls.output"}


def chat_gguf():
    return cached("chat-f32.gguf", lambda work: _convert(CHAT_WEIGHTS, _describe_llama, work))


def embedding_gguf():
    return cached(
        "embedding-f32.gguf", lambda work: _convert(EMBEDDING_WEIGHTS, _describe_bert, work)
    )


def reranking_gguf():
    return cached(
        "reranking-f32.gguf", lambda work: _convert(RERANKING_WEIGHTS, _describe_bert, work)
    )


def _convert(weights, describe, work):
    folder = downloaded(weights)
    config, tokenizer, options = (
        json.loads((folder / f"{name}.json").read_text())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    kind, layers = config["model_type"], config["num_hidden_layers"]
    writer = gguf.GGUFWriter(work / "model.gguf", kind)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])

    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    describe(writer, config | options | tokenizer["model"], tokens)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], layers)
    with safe_open(folder / "model.safetensors", "pt") as file:
        unused = "position_ids" if weights == RERANKING_WEIGHTS else "pooler|position_ids"
        for name in filter(lambda name: not re.search(unused, name), file.keys()):
            values = file.get_tensor(name).float()
            if re.search("[qk]_proj", name):
                values = _pair_rotary_halves(values, config)
            module, _, part = name.removeprefix("bert.").rpartition(".")
            renamed = _CLASSIFIER.get(module) or names.get_name(module)
            writer.add_tensor(f"{renamed}.{part}", values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return work / "model.gguf"


def _describe_llama(writer, config, tokens):
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in config["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(config["chat_template"])


def _describe_bert(writer, config, tokens):
    def spell(token):
        """GGUF marks the start of a word, where WordPiece marks its continuation."""
        if re.fullmatch(r"\[\w+]", token):
            return token
        return token[2:] if token.startswith("##") else f"\u2581{token}"

    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_list([spell(token) for token in tokens])
    writer.add_token_type_count(config["type_vocab_size"])


def _pair_rotary_halves(values, config):
    """transformers rotates a head's row i with row i + half, and llama.cpp rotates neighbours."""
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    return values.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2).contiguous()

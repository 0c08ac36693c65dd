"""Score pairs of a query and a document with a cross-encoder."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from queue_service.engines import scores
from queue_service.engines.parameters import Body
from queue_service.engines.protocol import Answer, Attempt, BadRequestError, Delta, EngineDeadError
from queue_service.engines.transformers.encoder_batches import EncoderBatcher, Row, model_inputs
from queue_service.engines.transformers.loading import load_model
from queue_service.engines.transformers.pairs import PairTokenizer
from queue_service.engines.transformers.validation import check_parameters
from queue_service.settings.engines import TransformersArgs

Activation = Callable[[torch.Tensor], torch.Tensor]

_ACTIVATIONS: dict[str, Activation] = {
    "Identity": torch.nn.Identity(),
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
}


class CrossEncoder:
    """Runs a sequence classification model whose one label is the relevance of a pair."""

    def __init__(self, folder: Path, args: TransformersArgs, *, has_gpu: bool) -> None:
        self._model = load_model(AutoModelForSequenceClassification, folder, args, has_gpu=has_gpu)
        config = self._model.config
        if config.num_labels != 1:
            message = f"The model is a classifier with {config.num_labels} labels."
            raise EngineDeadError(f"{message} A cross-encoder must have one.")
        self._activation = _activation_of(config)
        self._pairs = PairTokenizer(folder)
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = self._pairs.pad_token  # A decoder finds each row's end by it.
        positions = getattr(config, "max_position_embeddings", args.cache_tokens)
        self._context = min(self._pairs.max_length, positions)
        self._batcher = EncoderBatcher(self._logits)

    @property
    def progress(self) -> int:
        return self._batcher.progress

    async def start(self) -> None:
        await self._batcher.start()

    async def run(self, attempt: Attempt) -> AsyncGenerator[Delta | Answer]:
        rows = await asyncio.to_thread(self._prepare, attempt.body)
        values = torch.tensor(await self._batcher.run(rows))
        if attempt.body.get("use_activation") is not False:
            values = self._activation(values)
        yield scores.answer(attempt, values.tolist(), sum(len(row.ids) for row in rows))

    def check_alive(self) -> None:
        self._batcher.check_alive()

    async def stop(self) -> None:
        await self._batcher.stop()

    def _prepare(self, body: Body) -> list[Row]:
        check_parameters(body)
        rows = self._pairs.encode(body, self._context)
        if max(max(row.ids) for row in rows) >= self._model.get_input_embeddings().num_embeddings:
            raise BadRequestError("invalid_request", "A text has a token that the model lacks.")
        return rows

    def _logits(self, rows: list[Row]) -> list[float]:
        inputs = model_inputs(rows, self._model.config.pad_token_id, self._model.device)
        logits: list[float] = self._model(**inputs).logits[:, 0].float().tolist()
        return logits


def _activation_of(config: Any) -> Activation:
    """The function that vLLM would apply, so that scores don't depend on the engine."""
    if problem := getattr(config, "problem_type", None):
        return _ACTIVATIONS["Identity" if problem == "regression" else "Sigmoid"]
    named = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    named = named or getattr(config, "sbert_ce_default_activation_function", None) or "Sigmoid"
    if (name := named.rpartition(".")[2]) not in _ACTIVATIONS:
        raise EngineDeadError(f"The transformers engine does not support the activation {named}.")
    return _ACTIVATIONS[name]

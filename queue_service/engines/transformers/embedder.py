"""Compute embeddings with a sentence-transformers model, and score texts by their cosine."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from functools import cached_property
from pathlib import Path

import torch
from transformers import AutoModel

from queue_service.engines import parameters, responses, scores
from queue_service.engines.parameters import Body, Prompt
from queue_service.engines.protocol import Answer, Attempt, Delta
from queue_service.engines.transformers.encoder_batches import EncoderBatcher, Row, model_inputs
from queue_service.engines.transformers.loading import load_model
from queue_service.engines.transformers.pairs import PairTokenizer
from queue_service.engines.transformers.pooling import Pooling
from queue_service.engines.transformers.prompts import PromptTokenizer
from queue_service.engines.transformers.validation import check_parameters, unsupported
from queue_service.protocol import scoring
from queue_service.protocol.bodies import EMBEDDINGS
from queue_service.settings.engines import TransformersArgs

Vectors = list[list[float]]


class Embedder:
    """Runs an embedding model."""

    def __init__(self, folder: Path, args: TransformersArgs, *, has_gpu: bool) -> None:
        self._pooling = Pooling(folder)
        self._model = load_model(AutoModel, self._pooling.model_folder, args, has_gpu=has_gpu)
        vocabulary = self._model.get_input_embeddings().num_embeddings
        self._prompts = PromptTokenizer(self._pooling.model_folder, vocabulary)
        positions = getattr(self._model.config, "max_position_embeddings", args.cache_tokens)
        self._context = min(self._pooling.max_tokens or self._prompts.max_length, positions)
        with torch.inference_mode():
            self._dimensions = len(self._embed([Row([0])])[0])
        self._batcher = EncoderBatcher(self._embed)

    @property
    def progress(self) -> int:
        return self._batcher.progress

    async def start(self) -> None:
        await self._batcher.start()

    async def run(self, attempt: Attempt) -> AsyncGenerator[Delta | Answer]:
        is_scoring = attempt.url != EMBEDDINGS
        prepare = self._prepare_pairs if is_scoring else self._prepare
        rows = await asyncio.to_thread(prepare, attempt.body)
        vectors, tokens = await self._batcher.run(rows), sum(len(row.ids) for row in rows)
        build = _by_cosine if is_scoring else responses.embeddings
        yield await asyncio.to_thread(build, attempt, vectors, tokens)

    def check_alive(self) -> None:
        self._batcher.check_alive()

    async def stop(self) -> None:
        await self._batcher.stop()

    def _prepare(self, body: Body) -> list[Row]:
        if body.get("dimensions") not in (None, self._dimensions):
            raise unsupported(f"`dimensions` other than the model's {self._dimensions}")
        return self._encode(parameters.prompts(body), body)

    def _prepare_pairs(self, body: Body) -> list[Row]:
        """The queries and then the documents. Each is an input of its own, truncated as such."""
        check_parameters(body)
        texts = [
            self._pairs.shorten(text, min(limit, self._context + 1)) if limit else text
            for limit, side in zip(map(body.get, scores.LIMITS), scores.texts(body), strict=True)
            for text in side
        ]
        return self._encode(texts, body | {"input": texts})

    @cached_property
    def _pairs(self) -> PairTokenizer:
        return PairTokenizer(self._pooling.model_folder)

    def _encode(self, inputs: Sequence[Prompt], body: Body) -> list[Row]:
        if self._pooling.lower_case:
            inputs = [text.lower() if isinstance(text, str) else text for text in inputs]
        return [Row(self._prompts.encode(text, body, self._context)) for text in inputs]

    def _embed(self, rows: list[Row]) -> Vectors:
        inputs = model_inputs(rows, self._prompts.pad_token, self._model.device)
        states = self._model(**inputs).last_hidden_state
        return [self._pooling.pool(states[i, : len(row.ids)]) for i, row in enumerate(rows)]


def _by_cosine(attempt: Attempt, vectors: Sequence[list[float]], prompt_tokens: int) -> Answer:
    count, matrix = len(scoring.sides(attempt.body)[0]), torch.tensor(vectors)
    # One query is broadcast to every document.
    cosines = torch.nn.functional.cosine_similarity(matrix[:count], matrix[count:])
    return scores.answer(attempt, cosines.tolist(), prompt_tokens)

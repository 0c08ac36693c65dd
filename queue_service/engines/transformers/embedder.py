"""Compute embeddings with a sentence-transformers model."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModel

from queue_service.engines import parameters, responses
from queue_service.engines.parameters import Body
from queue_service.engines.protocol import Answer, Attempt, BadRequestError, Delta, EngineDeadError
from queue_service.engines.transformers import threads
from queue_service.engines.transformers.loading import load_model
from queue_service.engines.transformers.pooling import Pooling
from queue_service.engines.transformers.prompts import PromptTokenizer
from queue_service.engines.transformers.validation import unsupported
from queue_service.protocol.bodies import EMBEDDINGS
from queue_service.settings.engines import TransformersArgs

# Both include padding. An attempt queues less than a batch at a time, so that a large one can't
# starve the others.
_BATCH_TOKENS = 2048
_WORK_ITEM_TOKENS = 1024

Rows = list[list[int]]
Vectors = list[list[float]]


class _WorkItem(NamedTuple):
    """Some of one attempt's inputs. `vectors` resolves to None if the engine dies."""

    rows: Rows
    vectors: asyncio.Future[Vectors | None]


class Embedder:
    """Runs an embedding model, in batches that combine inputs from several attempts."""

    def __init__(self, folder: Path, args: TransformersArgs, *, has_gpu: bool) -> None:
        self._pooling = Pooling(folder)
        self._model = load_model(AutoModel, self._pooling.model_folder, args, has_gpu=has_gpu)
        vocabulary = self._model.get_input_embeddings().num_embeddings
        self._prompts = PromptTokenizer(self._pooling.model_folder, vocabulary)
        positions = getattr(self._model.config, "max_position_embeddings", args.cache_tokens)
        self._context = min(self._pooling.max_tokens or self._prompts.max_length, positions)
        self._computing = threading.Lock()
        self.progress = 0
        self._dimensions = len(self._embed([[0]])[0])
        self._queue: deque[_WorkItem] = deque()
        self._has_work = asyncio.Event()
        self._worker: asyncio.Task[None] | None = None
        self._dead_reason: str | None = None

    async def start(self) -> None:
        self._worker = asyncio.create_task(self._work())

    async def run(self, attempt: Attempt) -> AsyncGenerator[Delta | Answer]:
        if attempt.url != EMBEDDINGS:
            message = "This model only computes embeddings. Send inputs to /v1/embeddings."
            raise BadRequestError("unsupported_endpoint", message)
        rows = await asyncio.to_thread(self._prepare, attempt.body)
        vectors: Vectors = []
        for item in _split(rows):
            vectors += await self._submit(item)
        yield await asyncio.to_thread(responses.embeddings, attempt, vectors, sum(map(len, rows)))

    def check_alive(self) -> None:
        if self._dead_reason:
            raise EngineDeadError(self._dead_reason)

    async def stop(self) -> None:
        self._dead_reason = self._dead_reason or "The engine was stopped."
        if self._worker:
            self._worker.cancel()
            await asyncio.wait([self._worker])
        await threads.wait_for_end(self._computing.locked)

    def _prepare(self, body: Body) -> Rows:
        if body.get("dimensions") not in (None, self._dimensions):
            raise unsupported(f"`dimensions` other than the model's {self._dimensions}")
        inputs = parameters.prompts(body)
        if self._pooling.lower_case:
            inputs = [text.lower() if isinstance(text, str) else text for text in inputs]
        return [self._prompts.encode(text, body, self._context) for text in inputs]

    async def _submit(self, rows: Rows) -> Vectors:
        self.check_alive()
        item = _WorkItem(rows, asyncio.get_running_loop().create_future())
        self._queue.append(item)
        self._has_work.set()
        vectors = await item.vectors
        self.check_alive()
        return vectors or []

    async def _work(self) -> None:
        batch: list[_WorkItem] = []
        try:
            while await self._has_work.wait():
                if batch := self._next_batch():
                    await self._run_batch(batch)
                else:
                    self._has_work.clear()
        except Exception as error:  # Inputs were checked, so the model itself is broken.
            self._dead_reason = f"The embedding model failed: {error!r}"[:600]
        finally:
            for item in (*batch, *self._queue):
                _resolve(item, None)

    def _next_batch(self) -> list[_WorkItem]:
        batch: list[_WorkItem] = []
        rows: Rows = []
        while self._queue and (not rows or _padded(rows + self._queue[0].rows) <= _BATCH_TOKENS):
            item = self._queue.popleft()
            if not item.vectors.cancelled():
                batch.append(item)
                rows += item.rows
        return batch

    async def _run_batch(self, batch: list[_WorkItem]) -> None:
        rows = [row for item in batch for row in item.rows]
        vectors = iter(await asyncio.to_thread(self._embed, rows))
        self.progress += 1
        for item in batch:
            _resolve(item, [next(vectors) for _ in item.rows])

    def _embed(self, rows: Rows) -> Vectors:
        width, device = max(map(len, rows)), self._model.device
        ids = [row + [self._prompts.pad_token] * (width - len(row)) for row in rows]
        mask = [[1] * len(row) + [0] * (width - len(row)) for row in rows]
        with self._computing, torch.inference_mode():
            states = self._model(
                input_ids=torch.tensor(ids, device=device),
                attention_mask=torch.tensor(mask, device=device),
            ).last_hidden_state
            return [self._pooling.pool(states[i, : len(row)]) for i, row in enumerate(rows)]


def _split(rows: Rows) -> Iterator[Rows]:
    item: Rows = []
    for row in rows:
        if item and _padded([*item, row]) > _WORK_ITEM_TOKENS:
            yield item
            item = []
        item.append(row)
    yield item


def _padded(rows: Rows) -> int:
    return len(rows) * max(map(len, rows))


def _resolve(item: _WorkItem, vectors: Vectors | None) -> None:
    if not item.vectors.done():
        item.vectors.set_result(vectors)

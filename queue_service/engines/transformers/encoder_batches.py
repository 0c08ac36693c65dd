"""Run an encoder in batches that combine the inputs of several attempts."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from queue_service.engines.protocol import EngineDeadError
from queue_service.engines.transformers import threads

# Both include padding. An attempt queues less than a batch at a time, so that a large one can't
# starve the others.
_BATCH_TOKENS = 2048
_WORK_ITEM_TOKENS = 1024

Output = TypeVar("Output")


class Row(NamedTuple):
    """One input of an encoder."""

    ids: list[int]
    types: Sequence[int] = ()
    """For a pair, the text that each token belongs to."""


class _WorkItem(NamedTuple, Generic[Output]):
    """Some of one attempt's inputs. `outputs` resolves to None if the engine dies."""

    rows: list[Row]
    outputs: asyncio.Future[list[Output] | None]


class EncoderBatcher(Generic[Output]):
    """Calls `compute` in a thread, on one batch at a time. It returns an output for each row."""

    def __init__(self, compute: Callable[[list[Row]], list[Output]]) -> None:
        self.progress = 0
        self._compute = compute
        self._computing = threading.Lock()
        self._queue: deque[_WorkItem[Output]] = deque()
        self._has_work = asyncio.Event()
        self._worker: asyncio.Task[None] | None = None
        self._dead_reason: str | None = None

    async def start(self) -> None:
        self._worker = asyncio.create_task(self._work())

    async def run(self, rows: list[Row]) -> list[Output]:
        return [output for item in _split(rows) for output in await self._submit(item)]

    def check_alive(self) -> None:
        if self._dead_reason:
            raise EngineDeadError(self._dead_reason)

    async def stop(self) -> None:
        self._dead_reason = self._dead_reason or "The engine was stopped."
        if self._worker:
            self._worker.cancel()
            await asyncio.wait([self._worker])
        await threads.wait_for_end(self._computing.locked)

    async def _submit(self, rows: list[Row]) -> list[Output]:
        self.check_alive()
        item: _WorkItem[Output] = _WorkItem(rows, asyncio.get_running_loop().create_future())
        self._queue.append(item)
        self._has_work.set()
        outputs = await item.outputs
        self.check_alive()
        return outputs or []

    async def _work(self) -> None:
        batch: list[_WorkItem[Output]] = []
        try:
            while await self._has_work.wait():
                if batch := self._next_batch():
                    await self._run_batch(batch)
                else:
                    self._has_work.clear()
        except Exception as error:  # Inputs were checked, so the model itself is broken.
            self._dead_reason = f"The model failed: {error!r}"[:600]
        finally:
            for item in (*batch, *self._queue):
                _resolve(item, None)

    def _next_batch(self) -> list[_WorkItem[Output]]:
        batch: list[_WorkItem[Output]] = []
        rows: list[Row] = []
        while self._queue and (not rows or _padded(rows + self._queue[0].rows) <= _BATCH_TOKENS):
            item = self._queue.popleft()
            if not item.outputs.cancelled():
                batch.append(item)
                rows += item.rows
        return batch

    async def _run_batch(self, batch: list[_WorkItem[Output]]) -> None:
        rows = [row for item in batch for row in item.rows]
        outputs = iter(await asyncio.to_thread(self._forward, rows))
        self.progress += 1
        for item in batch:
            _resolve(item, [next(outputs) for _ in item.rows])

    def _forward(self, rows: list[Row]) -> list[Output]:
        with self._computing, torch.inference_mode():
            return self._compute(rows)


def model_inputs(rows: list[Row], pad_token: int, device: torch.device) -> dict[str, torch.Tensor]:
    width = max(len(row.ids) for row in rows)

    def padded(lists: Iterator[Sequence[int]], filler: int) -> torch.Tensor:
        filled = [[*each, *[filler] * (width - len(each))] for each in lists]
        return torch.tensor(filled, device=device)

    inputs = {
        "input_ids": padded((row.ids for row in rows), pad_token),
        "attention_mask": padded(([1] * len(row.ids) for row in rows), 0),
    }
    if any(row.types for row in rows):
        inputs["token_type_ids"] = padded((row.types for row in rows), 0)
    return inputs


def _split(rows: list[Row]) -> Iterator[list[Row]]:
    item: list[Row] = []
    for row in rows:
        if item and _padded([*item, row]) > _WORK_ITEM_TOKENS:
            yield item
            item = []
        item.append(row)
    yield item


def _padded(rows: list[Row]) -> int:
    return len(rows) * max(len(row.ids) for row in rows)


def _resolve(item: _WorkItem[Output], outputs: list[Output] | None) -> None:
    if not item.outputs.done():
        item.outputs.set_result(outputs)

"""Keep all of a model's replicas on one commit, also where its `revision` is a branch."""

import asyncio
from functools import partial

from queue_service.base.threads import in_daemon_thread
from queue_service.consumers.periodic import retry
from queue_service.engines import downloads, weights
from queue_service.engines.protocol import EngineDeadError
from queue_service.engines.vllm import loading
from queue_service.ledger.db.database import Database
from queue_service.ledger.fleet import revisions
from queue_service.settings import ModelSettings

_RESOLVE_SECONDS = 600


async def with_pinned_commit(database: Database, model: ModelSettings) -> ModelSettings:
    """Return the settings with a commit as `revision`. The first replica chooses it for all."""
    spec = _spec_for(model)
    if not (spec and spec.is_on_hub) or weights.COMMIT.fullmatch(spec.revision or ""):
        return model
    key = revisions.Key(model.name, spec.name, spec.revision or "main")
    commit = await retry("revision", partial(revisions.read, database, key))
    if commit is None:
        ours = await _resolve(spec)
        commit = await retry("revision", partial(revisions.pin, database, key, ours))
    engine = model.engine
    if engine.type == "vllm" and "revision" in engine.args:
        engine = engine.model_copy(update={"args": engine.args | {"revision": commit}})
    return model.model_copy(update={"revision": commit, "engine": engine})


async def adapter_revisions(model: ModelSettings) -> dict[str, str]:
    """Each adapter's version: a fingerprint of its files, or else its name on the server."""
    if not (model.adapters and model.reads_weights):
        return model.adapters

    def read() -> dict[str, str]:
        found = {name: weights.find(weights.WeightsSpec(at)) for name, at in model.adapters.items()}
        return {name: its.version for name, its in found.items() if its}

    try:
        return await in_daemon_thread(read)
    except weights.WeightsError as error:
        raise EngineDeadError(f"Can't load an adapter. {error}") from None


def _spec_for(model: ModelSettings) -> weights.WeightsSpec | None:
    if model.engine.type == "vllm":
        return loading.spec_for(model, model.engine)
    return weights.spec_for(model) if model.engine.type == "transformers" else None


async def _resolve(spec: weights.WeightsSpec) -> str:
    try:
        async with asyncio.timeout(_RESOLVE_SECONDS):
            return await downloads.resolve_commit(spec)
    except TimeoutError:
        raise EngineDeadError(f"Timed out resolving the commit of {spec.name!r}.") from None
    except weights.WeightsError as error:
        raise EngineDeadError(str(error)) from None

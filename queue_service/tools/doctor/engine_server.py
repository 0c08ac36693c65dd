"""Check the server behind an `openai` engine, from this machine."""

from queue_service.engines.http.client import HttpClient
from queue_service.engines.openai import name_on_server
from queue_service.engines.protocol import EngineError
from queue_service.settings import ModelSettings
from queue_service.tools.doctor.findings import Findings, failed, listed, ok, warning

_CHECK = "engine.server"


async def check_server(model: ModelSettings) -> Findings:
    if (engine := model.engine).type != "openai":
        return
    key = engine.api_key.get_secret_value() if engine.api_key else None
    client = HttpClient(engine.base_url, engine, api_key=key)
    try:
        cards = await client.list_models() or {}
    except EngineError as error:
        remedy = "Start the server, or correct the engine's base_url and api_key."
        yield failed(_CHECK, f"{model.name}: {error}", remedy)
        return
    finally:
        await client.close()
    server, names = f"{model.name}: {engine.base_url}", list(cards)
    try:
        client.use_adapters(model.adapters, names)
    except EngineError as error:
        yield failed(_CHECK, f"{model.name}: {error}", "Load it there, or correct `adapters`.")
    if not names:
        yield warning(_CHECK, f"{server} lists no models.", "Check that base_url ends in /v1.")
    # Ollama lists a model with its default tag, and answers without it.
    elif name_on_server(model, cards) in (*names, *(n.removesuffix(":latest") for n in names)):
        yield ok(_CHECK, f"{server} answers, and serves {listed(names)}.")
    else:
        message = f"{server} serves {listed(names)}, and not {model.weights or model.name}."
        yield warning(_CHECK, message, "Set `weights` to the server's name for the model.")

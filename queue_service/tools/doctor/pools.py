"""Whether each pool has nodes, and whether those have what its replicas need."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version

from queue_service.engines.weights import HUB_ID
from queue_service.settings import ModelSettings, Settings
from queue_service.tools.doctor.findings import Finding, failed, listed, ok, skipped, warning
from queue_service.tools.doctor.node_probe import Need

Reports = dict[str, dict[Need, str | None] | None]
"""By the id of each node that was asked. None for one that did not answer."""

_PACKAGE = ("package", "queue_service")
_SERVER_EXTRA = ("module", "asyncpg")
_REMEDIES = {
    "package": "Install queue-service[server] there.",
    "module": "Install queue-service there, with the extra [server] and that of the engine.",
    "program": "Install queue-service[vllm] there, or set the engine's `command`.",
    "path": "Mount it there, at the same path and readable, or mend the setting.",
}


@dataclass(frozen=True, slots=True)
class Pool:
    nodes: list[str]
    """The ids of those that could hold one of its replicas."""
    shortfall: str | None = None


@dataclass(frozen=True, slots=True)
class Survey:
    names: dict[str, str]
    """Of each live node, by id."""
    plain: list[str]
    """The nodes for the actors that hold no accelerator."""
    pools: list[Pool]
    """In the order of the settings' models."""
    may_grow: bool
    """Whether it is of a kind that can have an autoscaler."""


def of_placement(settings: Settings, survey: Survey) -> Iterator[Finding]:
    if not survey.plain:
        message = "No node matches ray.labels, so intake and delivery have nowhere to run."
        yield _lack(message, "ray.labels", may_come=False)
    for model, pool in zip(settings.models, survey.pools, strict=True):
        if model.accelerator is None or not model.replicas.max:
            continue
        if pool.shortfall:
            message = f"{model.name}: {pool.shortfall}"
            yield _lack(message, "its `accelerator`", may_come=survey.may_grow)
        else:
            message = f"{model.name}: nodes that suit {model.accelerator}: {len(pool.nodes)}."
            yield ok("ray.pools", message)


def _lack(message: str, setting: str, *, may_come: bool) -> Finding:
    if may_come:
        remedy = "That is fine if a worker group of Ray's autoscaler can start such a node."
        return warning("ray.pools", message, f"{remedy} Otherwise change {setting}.")
    return failed("ray.pools", message, f"Add such a node, or change {setting}.")


def wanted(settings: Settings) -> list[Need]:
    of_models = (need for model in settings.models for need in _needs_of(model))
    return list({_PACKAGE, _SERVER_EXTRA, *_plain_needs(settings), *of_models})


def of_nodes(settings: Settings, survey: Survey, reports: Reports) -> Iterator[Finding]:
    if silent := [survey.names[node] for node, report in reports.items() if report is None]:
        message = f"A small task failed or did not end on {listed(silent)}."
        yield warning("ray.nodes", message, "Look at the load and at Ray's logs there.")
    yield from _of_versions(survey, reports)
    faults = [
        *_missing(
            "ray.nodes", "The service", [_PACKAGE, _SERVER_EXTRA], [*reports], survey, reports
        ),
        *_missing(
            "ray.nodes", "The service", _plain_needs(settings), survey.plain, survey, reports
        ),
    ]
    yield from faults
    if not faults and (answered := len(reports) - len(silent)):
        yield ok("ray.nodes", f"The service is installed. Nodes asked: {answered}.")
    for model, pool in zip(settings.models, survey.pools, strict=True):
        if needs := _needs_of(model):
            yield from _of_engine(model.name, needs, pool, survey, reports)


def _of_engine(
    name: str, needs: list[Need], pool: Pool, survey: Survey, reports: Reports
) -> list[Finding]:
    if not any(reports.get(node) for node in pool.nodes):
        return [skipped("engine.nodes", f"{name}: it has no node to look at.")]
    found = ok("engine.nodes", f"{name}: its nodes have {listed([what for _, what in needs])}.")
    return [*_missing("engine.nodes", name, needs, pool.nodes, survey, reports)] or [found]


def _of_versions(survey: Survey, reports: Reports) -> Iterator[Finding]:
    own = version("queue-service")
    others = [
        f"{report[_PACKAGE]} on {survey.names[node]}"
        for node, report in reports.items()
        if report and report[_PACKAGE] not in (None, own)
    ]
    if others:
        message = f"This is release {own}, and there is {listed(others)}."
        yield warning("ray.nodes", message, "Run one release on every node.")


def _missing(
    check: str, who: str, needs: list[Need], nodes: list[str], survey: Survey, reports: Reports
) -> Iterator[Finding]:
    for need in needs:
        if names := [survey.names[n] for n in nodes if (has := reports.get(n)) and not has[need]]:
            message = f"{who} needs {need[1]}, which is missing on {listed(names)}."
            yield failed(check, message, _REMEDIES[need[0]])


def _plain_needs(settings: Settings) -> list[Need]:
    kafka = settings.kafka
    files = (kafka.ssl_ca_location, kafka.ssl_certificate_location, kafka.ssl_key_location)
    return [("path", path) for path in files if path]


def _needs_of(model: ModelSettings) -> list[Need]:
    weights = model.weights or ""
    folder = [] if HUB_ID.fullmatch(weights) or "://" in weights else [("path", weights)]
    if model.engine.type == "vllm":
        return [("program", (model.engine.command or ["vllm"])[0]), *folder]
    if model.engine.type == "transformers":
        return [("module", "torch"), ("module", "transformers"), *folder]
    return []

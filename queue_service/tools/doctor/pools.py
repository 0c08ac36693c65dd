"""Check that each model's pool has nodes, and that those nodes have what its replicas need."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version

from queue_service.engines.weights import HUB_ID
from queue_service.settings import ModelSettings, Settings
from queue_service.tools.doctor.findings import Finding, failed, listed, ok, skipped, warning
from queue_service.tools.doctor.node_probe import Need

Reports = dict[str, dict[Need, str | None] | None]
"""Each probed node's report, by node id. None if the node didn't respond."""

_PACKAGE = ("package", "queue_service")
_SERVER_EXTRA = ("module", "asyncpg")
_REMEDIES = {
    "package": "Install queue-service[server] there.",
    "module": "Install queue-service there, with the extra [server] and that of the engine.",
    "program": "Install queue-service[vllm] there, or set the engine's `command`.",
    "path": "Mount it there, at the same path and readable, or correct the setting.",
}


@dataclass(frozen=True, slots=True)
class PoolNodes:
    """The nodes that could hold a replica of one entry of `models`."""

    nodes: list[str]
    """Their ids."""
    shortfall: str | None = None
    """Why no node is suitable, if none is."""


@dataclass(frozen=True, slots=True)
class ClusterNodes:
    """The cluster's live nodes, and which of them suit each pool."""

    names: dict[str, str]
    """Each node's display name, by id."""
    plain: list[str]
    """The nodes for actors that need no accelerator."""
    pools: list[PoolNodes]
    """In the order of the settings' models."""
    may_grow: bool
    """Whether the cluster may have an autoscaler."""


def check_placement(settings: Settings, cluster: ClusterNodes) -> Iterator[Finding]:
    if not cluster.plain:
        message = "No node matches ray.labels, so intake and delivery have nowhere to run."
        yield _no_node(message, "ray.labels", may_grow=False)
    for model, pool in zip(settings.models, cluster.pools, strict=True):
        if model.accelerator is None or not model.replicas.max:
            continue
        if pool.shortfall:
            message = f"{model.name}: {pool.shortfall}"
            yield _no_node(message, "its `accelerator`", may_grow=cluster.may_grow)
        else:
            message = f"{model.name}: nodes that suit {model.accelerator}: {len(pool.nodes)}."
            yield ok("ray.pools", message)


def _no_node(message: str, setting: str, *, may_grow: bool) -> Finding:
    if may_grow:
        remedy = "That is fine if a worker group of Ray's autoscaler can start such a node."
        return warning("ray.pools", message, f"{remedy} Otherwise change {setting}.")
    return failed("ray.pools", message, f"Add such a node, or change {setting}.")


def all_needs(settings: Settings) -> list[Need]:
    """Everything to look for on the nodes."""
    of_models = (need for model in settings.models for need in _needs_of(model))
    return list({_PACKAGE, _SERVER_EXTRA, *_plain_needs(settings), *of_models})


def check_nodes(settings: Settings, cluster: ClusterNodes, reports: Reports) -> Iterator[Finding]:
    if unresponsive := [cluster.names[node] for node, report in reports.items() if report is None]:
        message = f"A test task failed or timed out on {listed(unresponsive)}."
        yield warning("ray.nodes", message, "Look at the load and at Ray's logs there.")
    yield from _check_versions(cluster, reports)
    problems = [
        *_missing(
            "ray.nodes", "The service", [_PACKAGE, _SERVER_EXTRA], [*reports], cluster, reports
        ),
        *_missing(
            "ray.nodes", "The service", _plain_needs(settings), cluster.plain, cluster, reports
        ),
    ]
    yield from problems
    if not problems and (answered := len(reports) - len(unresponsive)):
        yield ok("ray.nodes", f"The service is installed. Nodes asked: {answered}.")
    for model, pool in zip(settings.models, cluster.pools, strict=True):
        if needs := _needs_of(model):
            yield from _check_engine(model.name, needs, pool, cluster, reports)


def _check_engine(
    name: str, needs: list[Need], pool: PoolNodes, cluster: ClusterNodes, reports: Reports
) -> list[Finding]:
    if not any(reports.get(node) for node in pool.nodes):
        return [skipped("engine.nodes", f"{name}: it has no node to check.")]
    found = ok("engine.nodes", f"{name}: its nodes have {listed([what for _, what in needs])}.")
    return [*_missing("engine.nodes", name, needs, pool.nodes, cluster, reports)] or [found]


def _check_versions(cluster: ClusterNodes, reports: Reports) -> Iterator[Finding]:
    own = version("queue-service")
    others = [
        f"{report[_PACKAGE]} on {cluster.names[node]}"
        for node, report in reports.items()
        if report and report[_PACKAGE] not in (None, own)
    ]
    if others:
        message = f"This is release {own}, and there is {listed(others)}."
        yield warning("ray.nodes", message, "Run one release on every node.")


def _missing(
    check: str,
    who: str,
    needs: list[Need],
    nodes: list[str],
    cluster: ClusterNodes,
    reports: Reports,
) -> Iterator[Finding]:
    for need in needs:
        if names := [cluster.names[n] for n in nodes if (has := reports.get(n)) and not has[need]]:
            message = f"{who} needs {need[1]}, which is missing on {listed(names)}."
            yield failed(check, message, _REMEDIES[need[0]])


def _plain_needs(settings: Settings) -> list[Need]:
    kafka = settings.kafka
    files = (kafka.ssl_ca_location, kafka.ssl_certificate_location, kafka.ssl_key_location)
    return [("path", path) for path in files if path]


def _needs_of(model: ModelSettings) -> list[Need]:
    weights = model.weights or ""
    own = [] if HUB_ID.fullmatch(weights) or "://" in weights else [weights]
    folders = [("path", folder) for folder in (*own, *model.adapters.values())]
    if model.engine.type == "vllm":
        return [("program", (model.engine.command or ["vllm"])[0]), *folders]
    if model.engine.type == "transformers":
        return [("module", "torch"), ("module", "transformers"), *folders]
    return []

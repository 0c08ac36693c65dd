"""`queue-service doctor`: check a deployment and suggest fixes."""

import asyncio
import json
import logging
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from queue_service.base import wording
from queue_service.cli.operator import DataDir, find_dev, find_settings
from queue_service.cli.options import Config, Json
from queue_service.cli.printing import print_json
from queue_service.settings import Settings, SettingsError
from queue_service.tools.doctor.findings import Finding, failed

if TYPE_CHECKING:
    from queue_service.tools.doctor.pools import ClusterNodes

# KubeRay and Ray's launcher give each node this label. It is the only sign of an autoscaler.
_NODE_GROUP = "ray.io/node-group"
_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}


def doctor(config: Config = None, data_dir: DataDir = None, as_json: Json = False) -> None:
    """Check settings, connections, permissions and accelerators, and suggest fixes."""
    findings = _run_checks(config, data_dir)
    is_ok = all(finding.status != "failed" for finding in findings)
    if as_json:
        print_json({"ok": is_ok, "checks": [asdict(finding) for finding in findings]})
    else:
        _print(findings)
    if not is_ok:
        raise typer.Exit(1)


def _run_checks(config: Path | None, data_dir: Path | None) -> list[Finding]:
    from queue_service.tools.doctor.runner import check_all

    # aiokafka would log each failure that a finding already reports.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    try:
        folder = find_dev(config, data_dir)
        settings = find_settings(config, folder)
    except SettingsError as error:
        return [failed("settings", str(error), "Fix the settings, which the other checks need.")]
    ray_env = json.loads((folder / "dev.json").read_bytes())["ray_env"] if folder else None
    return asyncio.run(check_all(settings, find_nodes, ray_env))


def find_nodes(settings: Settings) -> "ClusterNodes":
    """Find the Ray nodes that suit each pool, by the fleet's own placement rules."""
    import ray

    from queue_service.consumers.fleet import nodes
    from queue_service.tools.doctor.pools import ClusterNodes, PoolNodes

    live = nodes.read_nodes()
    plain = [node.id for node in live if nodes.matches(settings.ray.labels, node)]
    pools = [
        PoolNodes([node.id for node in nodes.suitable(wanted, live)], nodes.shortfall(wanted, live))
        if (wanted := model.accelerator)
        else PoolNodes(plain)
        for model in settings.models
    ]
    hosts = {n["NodeID"]: n["NodeManagerHostname"] for n in ray.nodes()}  # type: ignore[no-untyped-call]
    names = {node.id: f"{hosts[node.id]} ({node.id[:8]})" for node in live}
    return ClusterNodes(names, plain, pools, any(_NODE_GROUP in node.labels for node in live))


def _print(findings: list[Finding]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        text = Text(wording.printable(finding.message))
        if finding.remedy:
            text.append(f"\nTo fix: {wording.printable(finding.remedy)}", "bold")
        table.add_row(Text(finding.status, _STYLES[finding.status]), finding.check, text)
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 1000
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
    counts: Counter[str] = Counter(finding.status for finding in findings)
    print("\n" + ", ".join(f"{status}: {counts[status]}" for status in _STYLES if counts[status]))

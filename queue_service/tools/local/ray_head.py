"""Ray for the local stack."""

import os
import shutil
import site
from pathlib import Path

import psutil

from queue_service.tools.local import ports, processes
from queue_service.tools.local.children import PYTHON, Children, Command
from queue_service.tools.local.ports import HOST
from queue_service.tools.local.supervisor import Component

KEPT_SESSIONS = 3

# Ray reads these as it is imported, in the cluster and in each driver.
LOOPBACK_ENV = {
    # Otherwise Ray finds its address by dialling a public one, and listens on that.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray still sends a report that reporting is off. A URL with no host can't reach even a proxy.
    "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
}

# Periodic work that serves Ray's dashboard, its autoscaler or other nodes, none of which run here.
_SINGLE_NODE_ENV = {
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_report_worker_backlog_interval_ms": "10000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    # The object store holds nothing of ours, and never spills.
    "RAY_raylet_check_gc_period_milliseconds": "2000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    # Look for new log files once a second, and not ten times.
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "LOG_NAME_UPDATE_INTERVAL_S": "1",
}

HEAD_OPTIONS = [
    "--head",
    "--block",
    f"--node-ip-address={HOST}",
    "--include-dashboard=false",
    "--disable-usage-stats",
    "--no-monitor",
    f"--object-store-memory={128 << 20}",
    # The fixed defaults would clash with any other Ray on the machine.
    "--min-worker-port=0",
    "--max-worker-port=0",
    "--dashboard-agent-listen-port=0",
]


class RayHead(Component):
    """A single-node Ray cluster that listens only on loopback and requires a token."""

    name = "ray"
    title = "Ray"
    stop_seconds = 0  # It has no state to save.

    def __init__(self, children: Children) -> None:
        super().__init__(children)
        self._port = ports.stable_port(self.folder, "ray")
        self._sessions = self.folder.subfolder("logs") / "ray"
        # Ray keeps its sockets beside its logs, so it gets a short name for their folder.
        self._short_name = children.scratch / "ray"
        self._servers: list[processes.Identity] = []
        self.address = f"{HOST}:{self._port}"
        self.folder.secret("ray-token")
        self.env = LOOPBACK_ENV | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.folder.subfolder("state") / "ray-token"),
        }

    async def prepare(self) -> Command:
        self._servers = []
        self._prepare_sessions()
        options = [*HEAD_OPTIONS, f"--port={self._port}", f"--temp-dir={self._short_name}"]
        env = self.env | _SINGLE_NODE_ENV | self._private_home()
        env["RAY_worker_niceness"] = "0"  # Otherwise engines run at a low priority.
        env["RAY_process_group_cleanup_enabled"] = "1"  # An engine dies with its actor.
        env["SPT_NOENV"] = "1"  # Process titles leave the environment, and our mark, in place.
        return Command([*PYTHON, "-m", "ray.scripts.scripts", "start", *options], env=env)

    async def is_ready(self) -> bool:
        if self.child is None or not self._started_file.exists():
            return False
        try:
            servers = psutil.Process(self.child.pid).children()
            essential = [server for server in servers if server.name() in ("gcs_server", "raylet")]
            self._servers = [processes.identify(server.pid) for server in essential]
        except psutil.Error:
            return False
        return True

    @property
    def is_running(self) -> bool:
        # `ray start --block` goes on waiting when one of these ends by SIGTERM.
        return super().is_running and all(map(processes.is_alive, self._servers))

    @property
    def essential_pids(self) -> list[int]:
        return [*super().essential_pids, *(pid for pid, _ in self._servers)]

    @property
    def _started_file(self) -> Path:
        return self._sessions / "ray_current_cluster"

    def _prepare_sessions(self) -> None:
        self._sessions.mkdir(exist_ok=True)
        self._started_file.unlink(missing_ok=True)
        for session in sorted(self._sessions.glob("session_2*"))[:-KEPT_SESSIONS]:
            shutil.rmtree(session, ignore_errors=True)
        if not self._short_name.is_symlink():
            self._short_name.symlink_to(self._sessions)

    def _private_home(self) -> dict[str, str]:
        """Give Ray a home with a bootstrap file, which stops it probing cloud metadata servers."""
        home = self.folder.subfolder("state") / "ray-home"
        home.mkdir(exist_ok=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        # The actors still need the user's models and packages.
        cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
        return {"HOME": str(home), "XDG_CACHE_HOME": cache, "PYTHONUSERBASE": site.getuserbase()}

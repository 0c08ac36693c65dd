"""A real Ray cluster of several nodes on loopback, whose accelerators are only declared."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time

import psutil

from queue_service.tools.local import supervisor
from queue_service.tools.local.children import PYTHON, Command, children_of
from queue_service.tools.local.folder import DataFolder
from queue_service.tools.local.ports import HOST
from queue_service.tools.local.ray_head import RayHead
from tests.support import service
from tests.support.fixtures import run

# `ray start` joins no cluster that is kept on loopback, so this does what Ray's own tests do.
_NODE = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
node = Node(RayParams(**json.loads(sys.argv[1])), head=False, spawn_reaper=False)
signal.pause()
"""
_NODE_OPTIONS = {
    "node_ip_address": HOST,
    "num_cpus": 8,
    "object_store_memory": 80 << 20,
    "min_worker_port": 0,
    "max_worker_port": 0,
    "dashboard_agent_listen_port": 0,
    "include_log_monitor": False,
}
# A killed node is noticed in seconds, and not in half a minute.
_HEAD_ENV = {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0"}
_NODE_ENV = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}

_OBSERVER = """
import json, sys, ray
ray.init(sys.argv[1], logging_level="ERROR", log_to_driver=False)
for line in sys.stdin:
    print("=", json.dumps(eval(line), default=str), flush=True)
"""


def eventually(probe, seconds=90):
    """Poll slowly: a query to Ray or the fleet takes CPU from what the test waits for."""
    return service.eventually(lambda: probe() or time.sleep(0.2), seconds)


class _Head(RayHead):
    async def prepare(self):
        command = await super().prepare()
        self.node_env = dict(command.env) | _NODE_ENV
        return Command(command.arguments, env=self.node_env | _HEAD_ENV)


class Cluster:
    """Has `address`, and `env`: what a driver adds to its environment to join."""

    def __init__(self, children, head):
        self.address, self.env = head.address, head.env
        self._children, self._head = children, head
        self._expected = set()
        self._observer = subprocess.Popen(
            [sys.executable, "-P", "-c", _OBSERVER, self.address],
            env=os.environ | self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def add_gpus(self, name, kind, count, labels=None, resources=None):
        """Start a node. `wait` returns once it has joined."""
        labels = {"ray.io/accelerator-type": kind} | (labels or {})
        resources = {f"accelerator_type:{kind}": 1} | (resources or {})
        self._add(name, {"num_gpus": count, "resources": resources}, labels, {})

    def add_slice(self, name, hosts=range(4)):
        """Start the hosts of a TPU v6e 4x4, which are called NAME-0 to NAME-3."""
        for host in hosts:
            # Without all four, a node with a TPU asks the cloud's metadata server.
            env = {
                "TPU_NAME": name,
                "TPU_WORKER_ID": str(host),
                "TPU_ACCELERATOR_TYPE": "v6e-16",
                "TPU_TOPOLOGY": "4x4",
            }
            self._add(f"{name}-{host}", {"resources": {"TPU": 4}}, {}, env)

    def wait(self):
        eventually(lambda: self.nodes().keys() >= self._expected, 180)

    def kill(self, name):
        self._expected.discard(name)
        self._children.kill(name)

    def drain(self, name):
        """Give the notice that a spot node gets."""
        client = "ray._raylet.GcsClient(address=sys.argv[1])"
        accepted, _ = self.ask(f"{client}.drain_node('{self.nodes()[name]}', 2, 'preempted', 0)")
        assert accepted

    def ask(self, expression):
        """The value of a Python expression in a driver that has imported `ray`."""
        print(expression, file=self._observer.stdin, flush=True)
        answer = next(line for line in self._observer.stdout if line.startswith("= "))
        return json.loads(answer[2:])

    def nodes(self):
        """The id of each live node but the head, by name."""
        alive = (node for node in self.ask("ray.nodes()") if node["Alive"])
        return {n["Labels"]["name"]: n["NodeID"] for n in alive if "name" in n["Labels"]}

    def groups(self):
        """The placement groups that hold resources or wait for them."""
        table = self.ask("ray.util.placement_group_table()")
        return [group for group in table.values() if group["state"] != "REMOVED"]

    def hosts_of(self, group):
        """The node of each bundle, in order."""
        names = {node_id: name for name, node_id in self.nodes().items()}
        placed = sorted(group["bundles_to_node_id"].items(), key=lambda pair: int(pair[0]))
        return [names.get(node_id) for _, node_id in placed]

    def node_of(self, pid):
        """The name of the node that runs a process, or None on the head."""
        family = {pid, *(parent.pid for parent in psutil.Process(pid).parents())}
        return next((name for name in self._expected if family & self._children.pids(name)), None)

    def close(self):
        self._observer.kill()
        self._observer.communicate()

    def _add(self, name, declared, labels, env):
        options = _NODE_OPTIONS | declared
        options |= {"gcs_address": self.address, "labels": labels | {"name": name}}
        # Nodes that start together would all pick the same free names.
        for socket in ("raylet_socket_name", "plasma_store_socket_name"):
            options[socket] = str(self._children.scratch / f"{socket[:6]}-{secrets.token_hex(4)}")
        command = Command([*PYTHON, "-c", _NODE, json.dumps(options)], self._head.node_env | env)
        self._expected.add(name)
        self._children.spawn(name, command)


@contextlib.contextmanager
def open_cluster(folder):
    """A head with no accelerator. Every node ends with the block, or with this process."""
    with children_of(DataFolder(folder)) as children:
        head = _Head(children)
        try:
            run(head.start())
            with contextlib.closing(Cluster(children, head)) as cluster:
                yield cluster
        finally:
            supervisor.stop([head])

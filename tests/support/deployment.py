"""The production processes on a real Ray cluster."""

import os
import re
import secrets
import subprocess

import yaml

from queue_service.settings import parse_settings
from queue_service.tools.local.services import service_command
from tests.support.cluster import eventually
from tests.support.service import Service, simulated

ON_DEMAND = {"min": 0, "up_delay": 0, "down_delay": 0.5, "target_in_flight": 1}


def pool(name, accelerator, most=1, **args):
    """A simulated model that runs one request a replica, and has replicas only while it must."""
    model = simulated(name, **{"slots": 1, "token_seconds": 0.01} | args)
    replicas = ON_DEMAND | {"max": most}
    return model | {"accelerator": accelerator, "replicas": replicas, "max_in_flight": 1}


class Deployment:
    """An API in this process, and any number of `workers` beside it."""

    def __init__(self, document, ray_cluster, folder):
        self.document = document | {
            "ray": {"address": ray_cluster.address, "namespace": f"t{secrets.token_hex(4)}"}
        }
        self.service = Service(
            parse_settings(self.document), ["intake", "delivery", "upkeep", "batches", "replicas"]
        )
        self.client = self.service.client
        self.processes = []
        self.env = os.environ | ray_cluster.env
        self._folder = folder

    def start_workers(self, *flags, **changes):
        config = self._folder / f"{len(self.processes)}.yaml"
        config.write_text(yaml.safe_dump(self.document | changes))
        command = service_command("workers", config, *flags)
        log = config.with_suffix(".log")
        with log.open("w") as output:
            process = subprocess.Popen(command, env=self.env, stdout=output, stderr=output)
        process.log, process.flags, process.changes = log.read_text, flags, changes
        self.processes.append(process)
        return process

    def ready(self, count, model="chat"):
        def probe():
            found = [r for r in self.service.model(model)["replicas"] if r["state"] == "ready"]
            return found if len(found) == count else None

        return eventually(probe)

    def watched(self, count, model="chat"):
        """Ready replicas that have answered the leader, which until then waits out a start."""
        replicas, leader = self.ready(count, model), self.processes[-1]
        wanted = {str(replica["pid"]) for replica in replicas}
        eventually(lambda: wanted <= set(re.findall(r"actor_pid\D+(\d+)", leader.log())))
        return replicas

    def restart_workers(self, **changes):
        """Kill the leader, and start another with the last one's changes and these."""
        last = self.processes[-1]
        last.kill()
        return self.start_workers(*last.flags, **last.changes | changes)

    def blocked(self, model, words, by="blocked_reason"):
        def probe():
            return words in (reason := self.service.model(model)[by] or "") and reason

        return eventually(probe)

    def close(self):
        for process in self.processes:
            process.terminate()
            process.wait(90)
        self.service.close()

"""Carry out a schedule. A signal goes only to a process that the stack has proved to be its own."""

import asyncio
import signal
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from benchmarks.chaos.history import Fault, History
from benchmarks.chaos.monitor import ROLES, ProcessMonitor, runs
from benchmarks.chaos.schedule import Step
from benchmarks.chaos.stack import Stack
from queue_service.tools.local import say

_WHOLE_SECONDS = 180
_TARGET_SECONDS = 180
_MAX_MISSES = 3


class Target(NamedTuple):
    processes: list[psutil.Process]
    replicas: tuple[int, ...] | None = ()
    part: str | None = None
    """Set where the target is all of a part, which may fork while we look."""
    group: str = ""
    host: Any = None


class Injector:
    def __init__(self, stack: Stack, monitor: ProcessMonitor, history: History) -> None:
        self._stack = stack
        self._monitor = monitor
        self._history = history
        self._lease = stack.shape.lease

    async def run(self, steps: Iterator[Step], count: int, seconds: float) -> None:
        """Spread `count` faults over `seconds`, or longer if the stack is slow to heal."""
        faults, misses, began = self._history.faults, 0, time.monotonic()
        # Maintenance ends no lease until it has been in touch with Postgres for a whole one.
        await asyncio.sleep(self._lease)
        async with asyncio.TaskGroup() as tasks:
            while len(faults) < count and misses < _MAX_MISSES:
                step = next(steps)
                if step.overlap is not None:
                    await asyncio.sleep(step.overlap * self._lease)
                else:
                    await asyncio.sleep(began + seconds * len(faults) / count - time.monotonic())
                    if await self._whole() is None:
                        return
                if target := await self._await_target(step):
                    self._begin(target)
                    faults.append(Fault(step.kind, time.time(), target.replicas))
                    say(f"{time.strftime('%X')} fault {len(faults)} of {count}: {step.kind}")
                    tasks.create_task(self._inflict(step, target, faults[-1]))
                else:
                    misses += 1
                    say(f"{step.kind} found no target, and does not count")
        if len(faults) < count:
            self._history.mishaps.append(f"only {len(faults)} of {count} faults found a target")

    def _begin(self, target: Target) -> None:
        self._monitor.disturbed.update(target.processes)

    async def _whole(self) -> float | None:
        whole_at = await self._monitor.whole(_WHOLE_SECONDS + self._stack.settings.workers.stall)
        if whole_at is None:
            self._history.mishaps.append(f"the stack did not heal: {list(self._monitor.missing())}")
        return whole_at

    async def _inflict(self, step: Step, target: Target, fault: Fault) -> None:
        action, seconds = step.kind.partition(":")[0], step.leases * self._lease
        processes, rules = target.processes, self._stack.settings.workers
        try:
            if action == "blip":
                _signal(processes, signal.SIGUSR1)
                await asyncio.sleep(seconds)
            elif action == "term":
                _signal(processes, signal.SIGTERM)
                await self._await_end(fault, processes, rules.drain + 30)
            else:
                # Before a kill too, so that none of several sees another die.
                self._freeze(target)
                if action == "kill":
                    _signal(processes, signal.SIGKILL)
                    await self._await_end(fault, processes, 30)
                elif action == "hang":
                    await self._await_end(fault, processes, 2 * rules.stall + 30)
                else:
                    await asyncio.sleep(seconds)
        finally:
            _signal(processes, signal.SIGCONT)
            if action == "cut":  # What the silent relay held is lost with its connections.
                _signal(processes, signal.SIGUSR1)
                await asyncio.sleep(0.1)
            if action in ("blip", "cut"):
                _signal(processes, signal.SIGUSR2)
            self._monitor.disturbed.difference_update(processes)
        fault.over_at = time.time() if step.leases else fault.at
        fault.whole_at = await self._healed(target)

    async def _healed(self, _target: Target) -> float | None:
        return await self._whole()

    def _freeze(self, target: Target) -> None:
        _signal(target.processes, signal.SIGSTOP)
        if target.part:
            forked = set(self._members(target.part)) - set(target.processes)
            _signal(forked, signal.SIGSTOP)
            target.processes.extend(forked)

    async def _await_end(self, fault: Fault, doomed: list[psutil.Process], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(map(runs, doomed)):
            if time.monotonic() > deadline:
                self._history.mishaps.append(f"{fault.kind}: still there after {seconds:g} s")
                return
            await asyncio.sleep(0.05)

    async def _await_target(self, step: Step) -> Target | None:
        deadline = time.monotonic() + _TARGET_SECONDS
        while time.monotonic() < deadline:
            targets = await asyncio.to_thread(self._targets, step.kind)
            if free := [target for target in targets if self._is_free(target)]:
                return free[int(step.choice * len(free))]
            await asyncio.sleep(0.5)
        return None

    def _is_free(self, target: Target) -> bool:
        """Two faults may not share a process: the end of one would end the other."""
        processes = target.processes
        return any(map(runs, processes)) and self._monitor.disturbed.isdisjoint(processes)

    def _targets(self, kind: str) -> list[Target]:
        action, _, name = kind.partition(":")
        if action in ("blip", "cut"):
            relay = self._members(self._stack.relays[name].name)
            return [Target(relay, None if name == "postgres" else ())]
        if name == "everything":
            parts = [self._members(part) for part in self._stack.parts]
            is_up = all(part.is_up for part in self._stack.parts.values())
            return [Target([p for part in parts for p in part], None, "postgres")] if is_up else []
        if name in self._stack.parts:
            return self._part_targets(name) if self._stack.parts[name].is_up else []
        ours = self._stack.ray_pids()
        return [t for t in self._actor_targets(name) if all(p.pid in ours for p in t.processes)]

    def _part_targets(self, name: str) -> list[Target]:
        members = self._members(name)
        if name == "ray":  # The head's own servers, and not the actors on it.
            servers = [process for process in members if _name(process) in ("gcs_server", "raylet")]
            return [Target(servers, None)]
        return [Target(members, None, name) if name == "postgres" else Target(members)]

    def _actor_targets(self, name: str) -> list[Target]:
        monitor = self._monitor
        replicas, engines = list(monitor.ready.values()), monitor.engines
        if name in ROLES:
            return [
                Target([actor]) for key, actor in monitor.actors.items() if key.startswith(name)
            ]
        if name == "engine":
            return [Target([engines[r.pid]], (r.pid,)) for r in replicas if r.pid in engines]
        if name == "replicas":
            return [Target(replicas, tuple(replica.pid for replica in replicas))]
        return [Target([replica], (replica.pid,)) for replica in replicas]

    def _members(self, part: str) -> list[psutil.Process]:
        """A `Process` knows its start time, and sends no signal to a later owner of its pid."""
        members = []
        for pid in sorted(self._stack.children.pids(part)):
            with suppress(psutil.Error):
                members.append(psutil.Process(pid))
        return members


def _signal(processes: Collection[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _name(process: psutil.Process) -> str | None:
    with suppress(psutil.Error):
        return process.name()
    return None

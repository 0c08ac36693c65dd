"""Keep the reason why a client's connections fail.

aiokafka only logs it. Its caller hears "unable to bootstrap", or nothing until a deadline passes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from aiokafka import client as plain_client
from aiokafka import errors
from aiokafka.conn import create_conn

from queue_service.kafka.errors import KafkaRefusedError, KafkaUnavailableError, hung_up, of_dial

_WITHOUT_A_REASON = (errors.KafkaConnectionError, errors.NodeNotReadyError)

_watcher: ContextVar["Dials | None"] = ContextVar("dials", default=None)


class Dials:
    def __init__(self) -> None:
        self._faults: dict[str, KafkaUnavailableError] = {}
        self._reached: tuple[str, str] | None = None
        # It has no hook for this. Clients that are not ours pass through untouched.
        plain_client.create_conn = _create_conn

    @contextmanager
    def watched(self) -> Iterator[None]:
        token = _watcher.set(self)
        try:
            yield
        finally:
            _watcher.reset(token)

    def forget(self) -> None:
        """Once a client has started, a bootstrap server that failed explains nothing."""
        self._faults.clear()

    def explain(self, error: KafkaUnavailableError, *, at_start: bool) -> KafkaUnavailableError:
        """The error of a call, or a better one if a failed connection is behind it."""
        if error.__cause__ is not None and not isinstance(error.__cause__, _WITHOUT_A_REASON):
            return error
        faults = sorted(self._faults.values(), key=lambda f: not isinstance(f, KafkaRefusedError))
        if faults:
            return type(faults[0])(*faults[0].args)
        if at_start and error.__cause__ and self._reached and "SASL" not in self._reached[1]:
            address, protocol = self._reached
            return hung_up(address, "expects SASL", protocol)
        return error

    async def dial(self, host: str, port: int, **options: Any) -> Any:
        address, protocol = f"{host}:{port}", options["security_protocol"]
        try:
            connection = await create_conn(host, port, **options)
        except (OSError, errors.KafkaError) as error:
            self._faults[address] = of_dial(error, address, protocol)
            raise
        self._faults.pop(address, None)
        self._reached = address, protocol
        return connection


async def _create_conn(host: str, port: int, **options: Any) -> Any:
    watcher = _watcher.get()
    return await (watcher.dial if watcher else create_conn)(host, port, **options)

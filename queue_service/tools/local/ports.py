"""Choose and probe ports on the loopback interface."""

import errno
import random
import socket

from queue_service.tools.local import StackError
from queue_service.tools.local.folder import DataFolder, write_private

HOST = "127.0.0.1"
# Below the ephemeral range, so that an outgoing connection can't take a component's port while
# that component restarts.
CANDIDATES = range(20_000, 32_000)

_reservations: list[socket.socket] = []


def claim(port: int) -> int:
    """Reserve a port that the user chose, or raise if it can't be bound."""
    if error := _bind_error(port):
        reason = "is already in use" if error.errno == errno.EADDRINUSE else "can't be used"
        raise StackError(
            f"Port {port} on {HOST} {reason} ({error.strerror}). Choose another with --port."
        )
    _reserve(port)
    return port


def free_port(preferred: int | None = None) -> int:
    for port in [preferred, *random.SystemRandom().sample(CANDIDATES, 200)]:
        if port and not _bind_error(port) and _reserve(port):
            return port
    raise StackError(f"Found no free port on {HOST}. Is the loopback interface up?")


def stable_port(folder: DataFolder, name: str) -> int:
    """Reuse the port that `name` had last time if it is free, so that clients find it again."""
    port_file = folder.subfolder("state") / f"{name}-port"
    last = port_file.read_text() if port_file.exists() else ""
    port = free_port(int(last) if last.isdecimal() else None)
    write_private(port_file, str(port))
    return port


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((HOST, port)) == 0


def _reserve(port: int) -> bool:
    """Keep this and other processes from choosing the port before its server has bound it.

    The reservation is a name in Linux's abstract socket namespace, so it ends with this process.
    """
    reservation = socket.socket(socket.AF_UNIX)
    try:
        reservation.bind(f"\0queue-service-port-{port}")
    except OSError:
        reservation.close()
        return False
    _reservations.append(reservation)
    return True


def _bind_error(port: int) -> OSError | None:
    with socket.socket() as probe:
        # As the servers do, so that connections in TIME_WAIT don't count.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError as error:
            return error
    return None

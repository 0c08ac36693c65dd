"""Run a function in a network namespace that has only loopback, and read a trace of its calls."""

import fcntl
import ipaddress
import json
import os
import re
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

AS_USER = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
UNSHARE = ["unshare", "--net", *AS_USER]
SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1
DNS_PORT = "53"

SOCKET_ADDRESS = re.compile(r'sa_family=AF_INET6?, sin6?_port=htons\((\d+)\).*?"([^"]+)"')


def call_inside(function, *arguments):
    """What a module's function returns, as JSON, when it runs in a new namespace."""
    try:
        subprocess.run([*UNSHARE, "true"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"This machine doesn't allow a network namespace: {error}")
    program = (
        f"from {__name__} import enter; import {function.__module__} as module; "
        f"enter(module.{function.__name__})"
    )
    command = [*UNSHARE, sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def enter(function):
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    print(json.dumps(function(*sys.argv[1:])))


def tracing(strace, trace):
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    # Without the data, which could look like an address.
    return [strace, "-f", "--seccomp-bpf", "-qq", "-s1", "-esignal=none", "-e", calls, "-o", trace]


def addresses(trace):
    """Each (call, host, port) in a trace. Unix sockets have none."""
    return {
        (re.search(r"[a-z]+", line)[0], host, port)
        for line in Path(trace).read_text(errors="replace").splitlines()
        for port, host in SOCKET_ADDRESS.findall(line)
    }


def beyond_loopback(found):
    # A resolver on loopback would pass the question on.
    return {(c, host, port) for c, host, port in found if not is_loopback(host) or port == DNS_PORT}


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback

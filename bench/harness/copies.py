"""Ways to put one file, or one tree, on every receiver. Each returns the sender's seconds.

The first host sends and the others receive. Receivers are waiting before the clock starts, and
every copy is compared with the source afterwards.
"""

import math
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager

from .peers import peer
from .process import SCRATCH, Failure, run

#: udpcast can stall for good under loss.
_PEER_PATIENCE = 30
#: About what a receiver takes, beside its copy.
_PROCESS_BYTES = 16 << 20

_TCP_RECEIVER = """
import fcntl, os, socket, sys
connection, _ = socket.create_server(("", 7000)).accept()
file, (out, into) = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT), os.pipe()
room = fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 1 << 20)
while left := os.splice(connection.fileno(), into, room):
    while left:
        left -= os.splice(out, file, left)
"""
_TCP_SENDER = """
import socket, sys, threading
def copy(host):
    with socket.create_connection((host, 7000)) as connection, open(sys.argv[1], "rb") as file:
        connection.sendfile(file)
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)
for host in sys.argv[2:]:
    threading.Thread(target=copy, args=[host]).start()
"""


@contextmanager
def checked_folders(hosts, source):
    """Yields an empty folder for each host, which must then get a copy of `source`."""
    folders = [SCRATCH / "copies" / host.name for host in hosts]
    for folder in folders:
        folder.mkdir(parents=True)
    _touch_memory(len(hosts) * (source.stat().st_size + _PROCESS_BYTES))
    try:
        yield folders
        for folder in folders:
            run("diff", "--recursive", "--brief", source, folder / source.name)
    finally:
        shutil.rmtree(SCRATCH / "copies")


def _touch_memory(size):
    """A virtual machine hands idle memory back, and whoever uses it next pays several times over."""
    with tempfile.TemporaryFile(dir=SCRATCH) as ballast:
        for _ in range(size >> 20):
            ballast.write(bytes(1 << 20))


def rcp_receivers(session, hosts, folders):
    command = [session.program("rcp-cast"), "recv", "--key", session.key]
    receivers = [host.start(*command, folder) for host, folder in zip(hosts, folders)]
    return [receiver.wait_for_text("is waiting") for receiver in receivers]


def rcp_send(session, hosts, source):
    """The sender's command."""
    to = ",".join(host.name for host in hosts[1:])
    return [session.program("rcp-cast"), "send", "--key", session.key, "--to", to, source]


def rcp(session, hosts, source, skip=0):
    """With `skip`, the time until all but that many of the last receivers have finished."""
    with checked_folders(hosts[1:], source) as folders:
        receivers = rcp_receivers(session, hosts[1:], folders)
        start = time.monotonic()
        sender = hosts[0].start(*rcp_send(session, hosts, source))
        for process in receivers[:-skip] if skip else [sender]:
            process.wait()
        seconds = time.monotonic() - start
        for process in [sender, *receivers]:
            process.wait()
    return seconds


@peer
def uftp(session, hosts, source):
    with checked_folders(hosts[1:], source) as folders, ExitStack() as daemons:
        for host, folder in zip(hosts[1:], folders):
            daemon = daemons.enter_context(host.start("uftpd", "-d", "-I", "eth0", "-D", folder))
            daemon.wait_for_text("Loaded")
        # Given the list, it need not wait for more receivers to turn up.
        listed = ",".join(host.ip for host in hosts[1:])
        return _timed(hosts[0], "uftp", "-I", "eth0", "-R", -1, "-b", 1400, "-H", listed, source)


@peer
def udpcast(session, hosts, source):
    """Infinity if it stalls, fails or leaves a wrong copy. The cause goes to standard error."""
    common = ["--interface", "eth0", "--nokbd", "--no-progress", "--file"]
    try:
        with checked_folders(hosts[1:], source) as folders, ExitStack() as stack:
            for host, folder in zip(hosts[1:], folders):
                receiver = host.start("udp-receiver", "--nosync", *common, folder / source.name)
                stack.enter_context(receiver).wait_for_text("UDP receiver")
            count = ["--min-receivers", len(folders)]
            return _timed(hosts[0], "udp-sender", *count, *common, source, patience=_PEER_PATIENCE)
    except Failure as failure:
        print(failure, file=sys.stderr)
        return math.inf


def tcp(hosts, source):
    """One connection to each receiver at once, with no encryption and no copy in user space."""
    with checked_folders(hosts[1:], source) as folders:
        for host, folder in zip(hosts[1:], folders):
            receiver = host.start(sys.executable, "-c", _TCP_RECEIVER, folder / source.name)
            receiver.wait_for_tcp_port(7000)
        addresses = [host.ip for host in hosts[1:]]
        return _timed(hosts[0], sys.executable, "-c", _TCP_SENDER, source, *addresses)


def local(hosts, source):
    """No network at all: each receiver runs `cp -a`."""
    with checked_folders(hosts[1:], source) as folders:
        start = time.monotonic()
        for copy in [host.start("cp", "-a", source, to) for host, to in zip(hosts[1:], folders)]:
            copy.wait()
        return time.monotonic() - start


def _timed(host, *command, **options):
    start = time.monotonic()
    host.start(*command).wait(**options)
    return time.monotonic() - start

"""What spares the sender's link in `rcp-cast`: relays, deltas and compression."""

import os
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from harness import copies
from harness.bed import Bed, Host, switch
from harness.peers import peer
from harness.process import SCRATCH, Failure, run
from harness.report import Line, at_most, takes_at_most, times
from harness.rows import row
from harness.session import Session
from rows.fanout import MIB, random_file

#: Receivers, Mb/s and MiB. Two cores cannot emulate the second; the third is that, slowed down.
CLOUDS = [(8, 200, 64), (32, 200, 64), (32, 25, 16)]
OLD_BYTES = 100 * MIB
CHANGE_BYTES = OLD_BYTES // 100
PAGE_BYTES = 4096
#: At most so much of each kind of data is sent.
SAMPLE_BYTES = 64 * MIB
PEER_TIMEOUT_SECONDS = 10
ONLY_IP_UNICAST = """
table bridge cloud { chain forward { type filter hook forward priority 0;
    ether type != { ip, arp } drop;
    ether type ip ether daddr & 01:00:00:00:00:00 == 01:00:00:00:00:00 drop; }; }
"""
#: Stores what comes from the host before it, and passes it to the next. The first reads the file.
TCP_RELAY = """
import os, socket, sys
path, onward = sys.argv[1], sys.argv[2:]
if os.path.exists(path):
    source, copy = os.open(path, os.O_RDONLY), None
else:
    source = socket.create_server(("", 7000)).accept()[0].detach()
    copy = open(path, "wb", buffering=0)
child = onward and socket.create_connection((onward[0], 7000))
while data := os.read(source, 1 << 18):
    child and child.sendall(data)
    copy and copy.write(data)
if child:
    child.shutdown(socket.SHUT_WR)
    child.recv(1)
"""


@contextmanager
def cloud(receivers: int, megabits: int) -> Iterator[Bed]:
    """Hosts that exchange only unicast IP, at this rate each way."""
    with switch(1 + receivers, offloads=True) as bed:
        run("ip", "netns", "exec", "switch", "nft", "--file", "-", input=ONLY_IP_UNICAST)
        for host in bed.hosts:
            bed.limit_uplink(host, f"{megabits}mbit")
            bed.limit_downlink(host, f"{megabits}mbit")
        yield bed


def _send_by_ip(session: Session, hosts: list[Host], source: Path) -> list[str | Path]:
    to = ",".join(host.ip for host in hosts[1:])
    return [session.program("rcp-cast"), "send", "--key", session.key, "--to", to, source]


def _relay(session: Session, hosts: list[Host], source: Path, dies: int | None = None) -> float:
    """The sender's seconds. If a receiver `dies` after one second, those of the last other one."""
    living = [host for host in hosts[1:] if dies is None or host is not hosts[dies]]
    with copies.checked_folders(living, source) as folders, tempfile.TemporaryDirectory() as lost:
        receivers = copies.rcp_receivers(session, living, folders)
        doomed = copies.rcp_receivers(session, [hosts[dies]] if dies else [], [lost])
        start = time.monotonic()
        with hosts[0].start(*_send_by_ip(session, hosts, source)) as sender:
            for process in doomed:
                time.sleep(1)
                process.stop()
            for process in receivers if doomed else [sender]:
                process.wait()
            return time.monotonic() - start


def _tcp_chain(hosts: list[Host], source: Path) -> float:
    """The floor: no encryption, no hashes, and no way around a failure."""
    relay, onward = [sys.executable, "-c", TCP_RELAY], list[str]()
    with copies.checked_folders(hosts[1:], source) as folders:
        for host, folder in zip(hosts[:0:-1], folders, strict=True):
            host.start(*relay, folder / source.name, *onward).wait_for_tcp_port(7000)
            onward = [host.ip]
        return _timed(hosts[0], *relay, source, *onward)


@row
def cast_cloud(session: Session) -> Iterator[Line]:
    """A file to 8 and to 32 receivers without multicast, with every link at one rate."""
    for receivers, megabits, size in CLOUDS:
        with cloud(receivers, megabits) as bed, random_file(size * MIB) as image:
            took = session.medians(
                one=partial(_relay, session, bed.hosts[:2], image),
                rcp=partial(_relay, session, bed.hosts, image),
                tcp=partial(_tcp_chain, bed.hosts, image),
            )
            death = _relay(session, bed.hosts, image, dies=3)
        work = (f"{size} MiB to {receivers} in a cloud of {megabits} Mb/s", "s", took["rcp"])
        yield Line(*work, ("to one", took["one"]), takes_at_most(1.25))
        yield Line(*work, ("a chain of plain TCP", took["tcp"]))
        limit = at_most(PEER_TIMEOUT_SECONDS)
        yield Line("what a death costs the others, once", "s", death - took["rcp"], target=limit)


def _update(bed: Bed, old: bytes, new: Path, copy: Callable[[Path], float]) -> dict[str, float]:
    """What `copy` costs the sender, if it is given a folder that has an old version."""
    with copies.checked_folders(bed.hosts[1:], new) as (folder,):
        (folder / new.name).write_bytes(old)
        os.utime(folder / new.name, (0, 0))
        before = bed[0].sent("bytes")
        seconds = copy(folder)
        return {"share": 100 * (bed[0].sent("bytes") - before) / OLD_BYTES, "seconds": seconds}


def _timed(host: Host, *command: object) -> float:
    start = time.monotonic()
    host.run(*command)
    return time.monotonic() - start


def _by_rcp(session: Session, bed: Bed, new: Path, folder: Path) -> float:
    (receiver,) = copies.rcp_receivers(session, bed.hosts[1:], [folder])
    seconds = _timed(bed[0], *copies.rcp_send(session, bed.hosts, new))
    receiver.wait()
    return seconds


def _by_rsync(bed: Bed, new: Path, folder: Path) -> float:
    settings = SCRATCH / "rsyncd.conf"
    settings.write_text(
        f"use chroot = no\n[in]\npath = {folder}\nread only = no\nuid = 0\ngid = 0\n"
    )
    # Given a socket for its input, it would serve that alone.
    serve = ["sh", "-c", 'exec rsync --daemon --no-detach --config="$0" </dev/null', settings]
    with bed[1].start(*serve) as daemon:
        daemon.wait_for_tcp_port(873)
        return _timed(bed[0], "rsync", "--times", new, f"{bed[1].ip}::in")


@row
def cast_delta(session: Session) -> Iterator[Line]:
    """A 100 MiB file of which the receiver has a version that differs by 1%."""
    old, added, at = os.urandom(OLD_BYTES), os.urandom(CHANGE_BYTES), OLD_BYTES // 3
    edits = {
        "overwritten": old[:at] + added + old[at + CHANGE_BYTES :],
        "overwritten in scattered pages": b"".join(
            os.urandom(PAGE_BYTES) + old[start + PAGE_BYTES : start + 100 * PAGE_BYTES]
            for start in range(0, OLD_BYTES, 100 * PAGE_BYTES)
        ),
        "appended": old + added,
        "inserted": old[:at] + added + b"!" + old[at:],
        "cut": old[:at] + old[at + CHANGE_BYTES + 1 :],
    }
    with switch(2, offloads=True) as bed, random_file(0) as new:
        by_rsync = peer(lambda _: _update(bed, old, new, partial(_by_rsync, bed, new)))
        for name, content in edits.items():
            new.write_bytes(content)
            got = session.medians(
                rcp=lambda: _update(bed, old, new, partial(_by_rcp, session, bed, new)),
                rsync=lambda: by_rsync(session),
            )
            rcp, rsync = got["rcp"], got["rsync"] or {}
            work = (f"1% of 100 MiB {name}: sent", "% of it", rcp["share"])
            yield Line(*work, target=at_most(3))
            yield Line(*work, ("rsync", rsync.get("share")))
            yield Line(f"1% {name}: time", "s", rcp["seconds"], ("rsync", rsync.get("seconds")))


@contextmanager
def sample(folder: str, pattern: str) -> Iterator[Path]:
    """One file that joins those of this machine which match, each once."""
    with random_file(0) as joined:
        with joined.open("wb") as output:
            for path in sorted(Path(folder).glob(pattern)):
                if path.is_file() and not path.is_symlink() and output.tell() < SAMPLE_BYTES:
                    with path.open("rb") as part:
                        shutil.copyfileobj(part, output)
            output.truncate(min(output.tell(), SAMPLE_BYTES))
        if joined.stat().st_size < 8 * MIB:
            raise Failure(f"{folder} has too little that matches {pattern}")
        yield joined


@row
def cast_compression(session: Session) -> Iterator[Line]:
    """Programs and text from behind a slow uplink, and on a fast link."""
    samples = {
        "programs": ("/usr/bin", "*"),
        "text": (sysconfig.get_path("stdlib"), "**/*.py"),
    }
    for kind, (folder, pattern) in samples.items():
        with sample(folder, pattern) as source:
            size = source.stat().st_size
            for receivers, rate in ((8, 100), (8, 300), (1, 300)):
                with switch(1 + receivers) as bed:
                    bed.limit_uplink(bed[0], f"{rate}mbit")
                    took = session.medians(
                        rcp=partial(copies.rcp, session, bed.hosts, source),
                        uftp=partial(copies.uftp, session, bed.hosts, source),
                    )
                work = f"{size / MIB:.0f} MiB of {kind} to {receivers}, {rate} Mb/s uplink"
                yield Line(work, "s", took["rcp"], ("uftp", took["uftp"]), times(2.5))
            with switch(2, offloads=True) as bed, random_file(size) as noise:
                took = session.medians(
                    rcp=partial(copies.rcp, session, bed.hosts, source),
                    noise=partial(copies.rcp, session, bed.hosts, noise),
                )
            beside = ("random data", took["noise"])
            yield Line(f"{kind} to one, fast link", "s", took["rcp"], beside, takes_at_most(1.03))

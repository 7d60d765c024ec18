"""Very many hosts on few cores, where control traffic must not feed on its own delays."""

import fcntl
import time
from collections.abc import Iterator
from pathlib import Path

from harness import copies
from harness.bed import Bed, switch
from harness.process import SCRATCH
from harness.report import Line, at_most
from harness.rows import row
from harness.session import Session
from rows.fanout import MIB, random_file

RECEIVERS = 200


def _cast_at_once(session: Session, bed: Bed, source: Path) -> dict[str, float]:
    """The time from the start of all the commands until the last has ended, and their frames."""
    frames_before = sum(host.sent("packets") for host in bed.hosts)
    with copies.checked_folders(bed.hosts[1:], source) as folders:
        receive = [session.program("rcp-cast"), "recv", "--key", session.key]
        commands = [copies.rcp_send(session, bed.hosts, source)]
        commands += [[*receive, folder] for folder in folders]
        # Each waits inside its host, so that entering the namespaces is not part of the time.
        with (SCRATCH / "gate").open("w") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            script = 'echo ready >&2 && exec flock --shared --no-fork "$0" "$@"'
            gated = ["sh", "-c", script, gate.name]
            pairs = zip(bed.hosts, commands, strict=True)
            started = [host.start(*gated, *command) for host, command in pairs]
            for process in started:
                process.wait_for_text("ready")
            start = time.monotonic()
        for process in started:
            process.wait()
        seconds = time.monotonic() - start
    frames = sum(host.sent("packets") for host in bed.hosts) - frames_before
    return {"seconds": seconds, "frames": frames / RECEIVERS}


@row
def cast_crowd(session: Session) -> Iterator[Line]:
    """1 MiB to 200 receivers that all start at the same moment as their sender."""
    with switch(1 + RECEIVERS) as bed, random_file(MIB) as image:
        got = session.medians(rcp=lambda: _cast_at_once(session, bed, image))["rcp"]
        tcp = copies.tcp(bed.hosts, image) if session.with_peers else None
    work = ("1 MiB to 200 receivers that start at once", "s", got["seconds"])
    yield Line(*work, target=at_most(3))
    yield Line(*work, ("200 TCP copies to waiting receivers, once", tcp))
    yield Line("frames of all hosts, for each receiver", "", got["frames"], target=at_most(100))

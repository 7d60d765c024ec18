"""What a stream costs beside a TCP connection: to open and close, and to keep while idle."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from harness.bed import CLIENT_CORE, SERVER_CORE, Bed, pair
from harness.peers import PORT, peer
from harness.report import Line, at_most, times
from harness.rows import row
from harness.session import Session

IDLE_STREAMS = 10_000
#: Pings are seconds apart, so a shorter time would miss them.
LEAST_IDLE_SECONDS = 3.0
INTERFACES = {"blocking": "", "Tokio": "-tokio"}


@peer
def _figures(session: Session, bed: Bed, transport: str, *options: str) -> dict[str, Any]:
    program, env = session.program("bench-streams"), {"RCP_KEY_FILE": session.key}
    host = bed[1].name if transport.startswith("rcp") else bed[1].ip
    words = [transport, f"{host}:{PORT}", *options]
    with bed[1].start(program, "server", *words, core=SERVER_CORE, env=env) as server:
        server.wait_for_text("listening")
        return dict(json.loads(bed[0].run(program, "client", *words, core=CLIENT_CORE, env=env)))


@row
def connections(session: Session) -> Iterator[Line]:
    """Connecting, one 64 B request and its reply, and closing, one after another, with a key."""
    time = f"--time={round(session.time * 1e6)}us"

    def thousands(transport: str) -> float | None:
        # A new network has no connections of earlier repeats in TIME_WAIT.
        with pair() as bed:
            figures = _figures(session, bed, transport, time)
        return None if figures is None else float(figures["per_second"]) / 1e3

    for name, suffix in INTERFACES.items():
        rate = session.medians(
            rcp=partial(thousands, f"rcp{suffix}"), tcp=partial(thousands, f"tcp{suffix}")
        )
        work = f"connect, request, close, {name}"
        yield Line(work, "k/s", rate["rcp"], ("TCP", rate["tcp"]), times(2))


@row
def idle_streams(session: Session) -> Iterator[Line]:
    """10,000 idle streams to one peer, each after one request. The figures are the worse end's."""
    options = [f"--idle={IDLE_STREAMS}", f"--time={max(session.time, LEAST_IDLE_SECONDS):.0f}s"]
    for name, suffix in INTERFACES.items():
        with pair() as bed:
            measure = partial(_figures, session, bed, f"rcp{suffix}", *options)
            used = session.medians(rcp=measure)["rcp"]
        if used is not None:
            work = f"{IDLE_STREAMS:,} idle streams, {name}"
            yield Line(f"{work}: CPU", "% of a core", used["cpu_percent"], None, at_most(0.1))
            yield Line(f"{work}: descriptors", "", used["descriptors"], None, at_most(0))
            yield Line(f"{work}: memory for each", "B", used["bytes_each"], None, at_most(2048))

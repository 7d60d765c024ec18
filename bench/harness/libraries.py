"""rustls, quinn, MPTCP and tonic, by `bench-peer`, from the first of two hosts to the second."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .bed import CLIENT_CORE, SERVER_CORE, Bed
from .peers import PORT, peer
from .process import SCRATCH, Process
from .session import Session

MIB = 1 << 20
#: Left to itself, glibc may give rustls's buffers back to the kernel after each write. Whether it
#: does depends on the heap's layout, and it costs more than half of the rate.
KEEP_HEAP = {"MALLOC_TRIM_THRESHOLD_": 64 * MIB, "MALLOC_TOP_PAD_": 16 * MIB}


@contextmanager
def measuring(
    session: Session, hosts: Bed, protocol: str, *options: str, time: float | None = None
) -> Iterator[Process]:
    """Yields the client, which has just started and will print JSON."""
    program, env = session.program("bench-peer"), KEEP_HEAP | {"RCP_KEY_FILE": session.key}
    words = [protocol, f"{hosts[1].ip}:{PORT}", SCRATCH / "certificate", *options]
    words.append(f"--time={round((time or session.time) * 1e6)}us")
    with hosts[1].start(program, "server", *words, core=SERVER_CORE, env=env) as server:
        server.wait_for_text("listening on")
        with hosts[0].start(program, "client", *words, core=CLIENT_CORE, env=env) as client:
            yield client


def _figures(session: Session, hosts: Bed, protocol: str, *options: str) -> dict[str, Any]:
    with measuring(session, hosts, protocol, *options) as client:
        return dict(json.loads(client.wait()))


@peer
def bandwidth(session: Session, hosts: Bed, protocol: str, mtu: int) -> float:
    """Of 1 MiB messages, in Gb/s."""
    return float(_figures(session, hosts, protocol, f"--size={MIB}", f"--mtu={mtu}")["gbps"])


@peer
def message_rate(session: Session, hosts: Bed, protocol: str) -> float:
    """Millions of 64-byte messages a second, with a write for each."""
    return float(_figures(session, hosts, protocol)["messages_per_second"]) / 1e6


@peer
def round_trip(session: Session, hosts: Bed, protocol: str) -> float:
    """The median for 64 bytes, in microseconds."""
    return float(_figures(session, hosts, protocol, "--work=echo")["rtt_us"]["p50"])


@peer
def grpc_calls(session: Session, hosts: Bed, transport: str, in_flight: int) -> float:
    """Thousands of tonic's unary calls a second, each with 64 bytes there and back."""
    figures = _figures(session, hosts, f"grpc-{transport}", f"--in-flight={in_flight}")
    return float(figures["calls_per_second"]) / 1e3

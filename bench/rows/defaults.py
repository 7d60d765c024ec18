"""What a user gets with a key and no link flag, beside other encrypted transports."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from harness import libraries, peers
from harness.bed import pair
from harness.process import Failure, Process
from harness.rails import HAS_MPTCP, Rails, rails
from harness.report import Line, at_most, takes_at_most, times
from harness.rows import row
from harness.session import Session

DEFAULTS: dict[str, Any] = {"link": None, "keyed": True}
TCP = "--transport=tcp"
MTUS = (1500, 9000)
EQUAL, UNEQUAL = (1000, 1000), (1000, 250)
#: Echoes this long keep every cable busy, and stop for as long as one holds anything up.
ECHO_SIZE = "--size=262144"
#: Seconds of echoes, and how many of them pass before the cable fails.
ECHO_TIME, FAILURE_TIME = 1.5, 0.7

Fault = Callable[[Rails], AbstractContextManager[None]]


@row
def default_bulk(session: Session) -> Iterator[Line]:
    """Bulk with default settings beside TLS, QUIC and plain TCP, at MTU 1500 and 9000."""
    for mtu in MTUS:
        with pair(mtu, offloads=True) as bed:
            own = partial(session.bandwidth, bed, **DEFAULTS)
            gbps = session.medians(
                rcp=own,
                stream=partial(own, "--transport=rcp-stream"),
                tls=partial(libraries.bandwidth, session, bed, "tls", mtu),
                quic=partial(libraries.bandwidth, session, bed, "quic", mtu),
                tcp=partial(own, TCP, "--congestion=cubic"),
            )
        work, tls = f"bulk, MTU {mtu}", ("TLS by rustls", gbps["tls"])
        yield Line(work, "Gb/s", gbps["rcp"], tls, times(2))
        yield Line(work, "Gb/s", gbps["rcp"], ("QUIC by quinn", gbps["quic"]))
        yield Line(work, "Gb/s", gbps["rcp"], ("plain TCP", gbps["tcp"]))
        yield Line(f"{work}, stream", "Gb/s", gbps["stream"], tls)


@row
def default_round_trip(session: Session) -> Iterator[Line]:
    """A 64 B round trip with default settings, beside the packet link alone, TLS and plain TCP."""
    with pair(offloads=True) as bed:
        us = session.medians(
            rcp=partial(session.round_trip, bed, **DEFAULTS),
            packet=partial(session.round_trip, bed, link="packet", keyed=True),
            tls=partial(libraries.round_trip, session, bed, "tls"),
            tcp=partial(session.round_trip, bed, TCP, **DEFAULTS),
        )
    work = ("64 B round trip", "us", us["rcp"])
    yield Line(*work, ("`--link packet`", us["packet"]), takes_at_most(1.1))
    yield Line(*work, ("TLS by rustls", us["tls"]))
    yield Line(*work, ("plain TCP", us["tcp"]))


@row
def default_rate(session: Session) -> Iterator[Line]:
    """64 B messages with default settings, beside ZeroMQ, TLS and plain TCP."""
    with pair(offloads=True) as bed:
        rate = session.medians(
            rcp=partial(session.message_rate, bed, **DEFAULTS),
            zeromq=partial(peers.zeromq, session, bed),
            tls=partial(libraries.message_rate, session, bed, "tls"),
            tcp=partial(session.message_rate, bed, TCP, **DEFAULTS),
        )
    work = ("64 B messages", "M/s", rate["rcp"])
    yield Line(*work, ("plain ZeroMQ", rate["zeromq"]), times(3))
    yield Line(*work, ("TLS, a write each", rate["tls"]))
    yield Line(*work, ("plain TCP, a write each", rate["tcp"]))


def _cables(mbps: Sequence[int]) -> str:
    return f"{' + '.join(f'{rate:,}' for rate in mbps)} Mb/s"


@row
def several_cables(session: Session) -> Iterator[Line]:
    """Bulk on two cables, equal and unequal, beside their sum and MPTCP."""
    for mtu in MTUS:
        for mbps in (EQUAL, UNEQUAL):
            with rails(mbps, mtu) as bed:
                flags = DEFAULTS | {"interfaces": bed.interfaces}
                mptcp = partial(libraries.bandwidth, session, bed.hosts, "mptcp", mtu)
                gbps = session.medians(
                    rcp=partial(session.bandwidth, bed.hosts, **flags),
                    mptcp=mptcp if HAS_MPTCP else lambda: None,
                )
            work = (f"bulk on {_cables(mbps)}, MTU {mtu}", "Gb/s", gbps["rcp"])
            yield Line(*work, ("their sum", sum(mbps) / 1000), times(0.9))
            yield Line(*work, ("plain MPTCP", gbps["mptcp"]))


def _pause(client: Process, fault: AbstractContextManager[None]) -> float:
    """In milliseconds: how much longer than the median the slowest echo took."""
    time.sleep(FAILURE_TIME)
    with fault:
        if not client.is_running:
            raise Failure(f"the echoes ended before the cable failed: {client.log}")
        micros = json.loads(client.wait())["rtt_us"]
    return float(micros["max"] - micros["p50"]) / 1000


def _rcp_pause(session: Session, fault: Fault) -> float:
    with rails(EQUAL) as bed:
        flags, (near, far) = DEFAULTS | {"interfaces": bed.interfaces}, bed.hosts.hosts
        with session.serving([far], **flags) as (server,):
            client = session.start_client(near, "lat", server, ECHO_SIZE, time=ECHO_TIME, **flags)
            return _pause(client, fault(bed))


def _mptcp_pause(session: Session, fault: Fault) -> float | None:
    if not (HAS_MPTCP and session.with_peers):
        return None
    with rails(EQUAL) as bed:
        words = ["mptcp", "--work=echo", ECHO_SIZE]
        with libraries.measuring(session, bed.hosts, *words, time=ECHO_TIME) as client:
            return _pause(client, fault(bed))


@row
def pulled_cable(session: Session) -> Iterator[Line]:
    """The pause when one of two cables is pulled, or silently loses everything."""
    for name, fault in (("is pulled", Rails.unplugged), ("falls silent", Rails.silenced)):
        ms = session.medians(
            rcp=partial(_rcp_pause, session, fault), mptcp=partial(_mptcp_pause, session, fault)
        )
        work = (f"pause when one of {_cables(EQUAL)} {name}", "ms", ms["rcp"])
        yield Line(*work, None, at_most(50))
        yield Line(*work, ("plain MPTCP", ms["mptcp"]))


@row
def grpc(session: Session) -> Iterator[Line]:
    """tonic's unary calls on RCP with default settings, beside tonic on TLS and on plain TCP."""
    with pair(offloads=True) as bed:
        for in_flight, target in ((1, 2), (500, 1.2)):
            over = partial(libraries.grpc_calls, session, bed, in_flight=in_flight)
            calls = session.medians(**{name: partial(over, name) for name in ("rcp", "tls", "tcp")})
            work = (f"gRPC calls of 64 B, {in_flight} in flight", "k/s", calls["rcp"])
            yield Line(*work, ("on TLS", calls["tls"]), times(target))
            yield Line(*work, ("on plain TCP", calls["tcp"]))

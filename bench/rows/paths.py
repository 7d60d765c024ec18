"""Bulk with a key on paths with delay, beside the faster of CUBIC and BBR."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

from harness.bed import SERVER_CORE
from harness.cable import Cable, LongPair, long_pair, small_buffers
from harness.process import Failure
from harness.report import Line, at_least, times
from harness.rows import row
from harness.session import Session

CLEAN, IMPAIRED = 0.95, 0.8
USUAL = Cable(mbps=100, round_trip=20)
CUBIC, BBR = (["--transport=tcp", f"--congestion={name}"] for name in ("cubic", "bbr"))


@dataclass(frozen=True)
class Case:
    name: str
    cable: Cable
    link: str = "packet"
    has_small_buffers: bool = False
    #: Whether a program that never sleeps shares the receiver's core.
    is_receiver_busy: bool = False

    def lossy(self) -> "Case":
        cable = replace(self.cable, loss=0.01)
        return replace(self, name=", ".join(filter(None, [self.name, "1% loss"])), cable=cable)

    def title(self) -> str:
        path = f"{self.cable.mbps:,} Mb/s, {self.cable.round_trip:g} ms"
        return f"{path}, {self.name}" if self.name else path

    def seconds(self, session: Session) -> float:
        """Long enough for the start not to decide the result."""
        round_trip = max(self.cable.round_trip, self.cable.later_round_trip) / 1000
        return float(session.time) + 50 * round_trip


def _mbps(session: Session, pair: LongPair, case: Case, transport: list[str]) -> float:
    seconds = case.seconds(session)
    with ExitStack() as stack:
        if case.has_small_buffers:
            stack.enter_context(small_buffers())
        if case.is_receiver_busy:
            hog = pair.hosts[1].start("sh", "-c", "while :; do :; done", core=SERVER_CORE)
            stack.enter_context(hog)
        if case.cable.later_round_trip:
            stack.enter_context(pair.rerouted(after=seconds / 3))
        flags = {"time": seconds, "link": case.link, "keyed": True}
        return 1000 * float(session.bandwidth(pair.hosts, *transport, **flags))


def _beside_tcp(session: Session, case: Case, target: float) -> Line:
    with long_pair(case.cable) as pair:
        mbps = session.medians(
            RCP=lambda: _mbps(session, pair, case, []),
            CUBIC=lambda: _mbps(session, pair, case, CUBIC),
            BBR=lambda: _mbps(session, pair, case, BBR),
        )
    faster = max(("CUBIC", "BBR"), key=mbps.get)
    return Line(case.title(), "Mb/s", mbps["RCP"], (faster, mbps[faster]), times(target))


def _with_and_without_loss(session: Session, *cases: Case, target: float) -> Iterator[Line]:
    for case in cases:
        yield _beside_tcp(session, case, target)
        yield _beside_tcp(session, case.lossy(), IMPAIRED)


@row
def long_paths(session: Session) -> Iterator[Line]:
    """Round trips from 0.2 to 100 ms."""
    paths = [(1000, 0.2), (1000, 2), (100, 20), (1000, 20), (100, 100)]
    cases = [Case("", Cable(mbps, round_trip)) for mbps, round_trip in paths]
    cases.append(Case("UDP link", Cable(100, 80, queue_kb=1000), link="udp"))
    return _with_and_without_loss(session, *cases, target=CLEAN)


@row
def rough_paths(session: Session) -> Iterator[Line]:
    """Jitter, reordering, a policer, a shallow queue and a longer route."""
    return _with_and_without_loss(
        session,
        Case("5 ms of jitter", replace(USUAL, jitter=5)),
        Case("reordered by 2 ms", replace(USUAL, reordering=2)),
        Case("a policer with a 100 kB burst", replace(USUAL, queue_kb=100, is_policed=True)),
        Case("a 32 kB queue", replace(USUAL, queue_kb=32)),
        Case("then 60 ms", replace(USUAL, later_round_trip=60)),
        target=IMPAIRED,
    )


@row
def weak_hosts(session: Session) -> Iterator[Line]:
    """A receiver that shares its core, and the socket buffers of an untuned kernel."""
    return _with_and_without_loss(
        session,
        Case("a busy receiver", Cable(1000, 0.2), is_receiver_busy=True),
        Case("a busy receiver", USUAL, is_receiver_busy=True),
        Case("UDP link, small buffers", USUAL, link="udp", has_small_buffers=True),
        target=IMPAIRED,
    )


@row
def long_sharing(session: Session) -> Iterator[Line]:
    """One RCP flow and one CUBIC flow on the same long path."""
    case = Case("a 256 kB queue", replace(USUAL, queue_kb=256))
    with long_pair(case.cable) as pair:
        client, server = pair.hosts.hosts

        def share(measured: list[str], rival: list[str]) -> float:
            """The rival starts first and is stopped last, so that the other is never alone.

            A CUBIC flow that comes late takes about 8 s to reach its share, beside any rival.
            """
            with (
                session.serving([server], keyed=True) as (sink,),
                session.start_client(client, "bw", sink, *rival, time=60, keyed=True) as other,
            ):
                time.sleep(1)
                seconds = 12 * case.seconds(session)
                result = session.run_client(client, "bw", sink, *measured, time=seconds, keyed=True)
                if not other.is_running:
                    raise Failure(f"the rival flow ended early: {other.log}")
            return 100 * 1000 * float(result["gbps"]) / case.cable.mbps

        got = session.medians(
            rcp=lambda: share([], CUBIC),
            cubic=lambda: share(CUBIC, []),
            control=lambda: share(CUBIC, CUBIC),
        )
    yield Line(f"RCP beside CUBIC: {case.title()}", "% of it", got["rcp"], None, at_least(25))
    yield Line("what CUBIC keeps beside RCP", "% of it", got["cubic"], None, at_least(25))
    yield Line("what CUBIC keeps beside CUBIC", "% of it", got["control"])

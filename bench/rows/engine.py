"""What the library costs: over the floor, in instructions, in CPU time, and among threads."""

from collections.abc import Iterator
from functools import partial

from harness import callgrind
from harness.bed import CLIENT_CORE, Bed, pair
from harness.process import Failure
from harness.report import Line, at_most, takes_at_most, times, within
from harness.rows import row
from harness.session import Session

FLOOR, UDP, TCP = "--transport=raw", "--transport=udp", "--transport=tcp"
#: The share of the requests a second that a paced client must really make.
LEAST_PACE = 0.8


@row
def over_floor(session: Session) -> Iterator[Line]:
    """A spinning 64 B round trip with a key, and on the UDP link, beside their floors."""
    with pair() as bed:
        spinning = partial(session.round_trip, bed, spin=True)
        us = session.medians(
            keyed=partial(spinning, keyed=True),
            floor=partial(spinning, FLOOR),
            udp_link=partial(spinning, link="udp"),
            udp=partial(spinning, UDP, link="udp"),
        )
    work = "64 B round trip, spinning"
    yield Line(f"{work}, keyed", "us", us["keyed"], ("floor", us["floor"]), within(0.8))
    yield Line(f"{work}, UDP link", "us", us["udp_link"], ("bare UDP", us["udp"]), within(0.7))


@row
def instructions(session: Session) -> Iterator[Line]:
    """The user-space instructions of one end for a 64 B round trip, by callgrind."""
    cases = [
        ("packet link", "packet", False),
        ("keyed", "packet", True),
        ("UDP link", "udp", False),
    ]
    with pair() as bed:
        for name, link, keyed in cases:
            words = ["ping-pong", f"/run/netns/{bed[1].name}", "--count=150"]
            command = [session.program("rcp-bench"), *words, *session.flags(link, keyed)]
            count = callgrind.count(bed[0], command)
            yield Line(f"instructions at each end, {name}", "", count.total)
            yield Line("of those, before the answer's system call", "", count.before)


@row
def bulk_sizes(session: Session) -> Iterator[Line]:
    """Bulk on the packet link beside the floor, in messages from 4 KiB to 64 MiB."""
    with pair() as bed:
        for size in ("4KiB", "16KiB", "64KiB", "1MiB", "16MiB", "64MiB"):
            gbps = session.medians(
                rcp=partial(session.bandwidth, bed, f"--size={size}"),
                floor=partial(session.bandwidth, bed, FLOOR),
            )
            work = f"bulk in messages of {size[:-3]} {size[-3:]}"
            yield Line(work, "Gb/s", gbps["rcp"], ("floor", gbps["floor"]), times(0.9))


def _server_micros(session: Session, bed: Bed, per_second: int, transport: str) -> float:
    """The client spins, so that it keeps its pace and the server never pays for waking it."""
    with session.serving([bed[1]], keyed=True) as (server,):
        words = ["lat", server, f"--pace={1_000_000 // per_second}us", transport]
        result = session.run_client(bed[0], *words, keyed=True, spin=True)
    made = result["samples"] / result["seconds"]
    if made < LEAST_PACE * per_second:
        raise Failure(f"{transport} made {made:,.0f} requests a second, not {per_second:,}")
    return float(result["cpu_us_per_round_trip"]["server"])


@row
def server_cpu(session: Session) -> Iterator[Line]:
    """A server's CPU time for a request at 1,000 to 20,000 a second, with default settings."""
    with pair() as bed:
        for per_second in (1000, 5000, 10_000, 20_000):
            measure = partial(_server_micros, session, bed, per_second)
            us = session.medians(
                socket=partial(measure, "--transport=rcp"),
                Tokio=partial(measure, "--transport=rcp-async"),
                tcp=partial(measure, TCP),
            )
            for name in ("socket", "Tokio"):
                work = f"server's CPU time for a request, {per_second:,} a second, {name}"
                yield Line(work, "us", us[name], ("TCP", us["tcp"]), takes_at_most(1.5))


@row
def contention(session: Session) -> Iterator[Line]:
    """Calls on an idle socket beside a thread in bulk, and 128 threads that send beside one."""
    with pair() as bed:

        def measure(core: int | None, action: str, *words: str) -> object:
            with session.serving([bed[1]], keyed=True) as (server,):
                return session.run_client(bed[0], action, server, *words, core=core, keyed=True)

        # Unpinned, the threads also take the server's core and it theirs, so that has no target.
        for core, where in ((CLIENT_CORE, ""), (None, ", sharing the server's core")):
            got = session.medians(
                calls=partial(measure, core, "contention"),
                one=partial(measure, core, "rate"),
                many=partial(measure, core, "rate", "--threads=128"),
            )
            is_judged = core is not None
            for call, field in (("non-blocking receive", "receive_us"), ("64 B send", "send_us")):
                work = f"{call} on an idle socket beside bulk, p99{where}"
                p99 = got["calls"][field]["p99"]
                yield Line(work, "us", p99, None, at_most(50) if is_judged else None)
            one, many = (got[name]["messages_per_second"] / 1e6 for name in ("one", "many"))
            work, target = f"64 B messages, 128 threads{where}", times(0.8) if is_judged else None
            yield Line(work, "M/s", many, ("one thread", one), target)

"""The combinations behind the headline figures, in which a cliff would otherwise hide."""

import json
import time
from functools import partial

from harness.bed import pair, switch
from harness.process import Failure
from harness.report import Line, takes_at_most, times
from harness.rows import row

# On a clean link CUBIC is the faster of the usual controllers.
TCP = ["--transport=tcp", "--congestion=cubic"]
#: The most that an interface may cost over the plain socket.
INTERFACE_COST = 1.2


def _three_figures(session, hosts, *words, **flags):
    return {
        "us": session.round_trip(hosts, *words, spin=True, **flags),
        "M/s": session.message_rate(hosts, *words, **flags),
        "Gb/s": session.bandwidth(hosts, *words, **flags),
    }


def _group_of_one(session, hosts):
    def measure(*words, **flags):
        return session.bench(hosts, "mcast", "--transport=rcp", *words, **flags)["results"][0]

    return {
        "us": measure(spin=True)["round_trips"]["last"]["rtt_us"]["p50"],
        "M/s": measure("--size=64")["messages_per_second"] / 1e6,
        "Gb/s": measure()["gbps_each"],
    }


def _paths(bed):
    return {
        "packet link": (bed, "packet"),
        "UDP link": (bed, "udp"),
        "one host": ([bed[0], bed[0]], "packet"),
        "xdp link": (bed, "xdp"),
    }


def _interface_target(unit):
    return takes_at_most(INTERFACE_COST) if unit == "us" else times(1 / INTERFACE_COST)


WORK = {"us": "64 B round trip, spinning", "M/s": "64 B messages", "Gb/s": "bulk"}


@row
def links(session):
    """Each link, keyed and open, beside TCP with offloads on. The xdp link needs real root."""
    with pair(offloads=True) as bed:
        for name, (hosts, link) in _paths(bed).items():
            got = session.medians(
                open=partial(_three_figures, session, hosts, link=link),
                keyed=partial(_three_figures, session, hosts, link=link, keyed=True),
                tcp=partial(_three_figures, session, hosts, *TCP),
            )
            for secrecy in ("open", "keyed"):
                for unit, work in WORK.items():
                    tcp = ("TCP", got["tcp"][unit])
                    yield Line(f"{work}, {name}, {secrecy}", unit, got[secrecy][unit], tcp)


@row
def interfaces(session):
    """Each interface beside the plain socket, on the packet link, the UDP link and one host."""
    with pair(offloads=True) as bed:
        for path, (hosts, link) in _paths(bed).items():
            if link == "xdp":
                continue
            measure = partial(_three_figures, session, hosts, link=link)
            group = {"group": partial(_group_of_one, session, bed)} if path == "packet link" else {}
            got = session.medians(
                socket=measure,
                stream=partial(measure, "--transport=rcp-stream"),
                tokio=partial(measure, "--transport=rcp-async"),
                **group,
            )
            socket = got.pop("socket")
            for name, figures in got.items():
                for unit, figure in figures.items():
                    work, beside = f"{WORK[unit]}, {path}, {name}", ("socket", socket[unit])
                    yield Line(work, unit, figure, beside, _interface_target(unit))


@row
def sizes(session):
    """Odd sizes from 1 B to 1 GiB, on either side of a frame and of the powers of two."""
    chosen = [1, 63, 255, 1399, 1473, 2999, 4097, 16_385, 65_537, 1_048_577, 33_554_431, 2**30 - 1]
    for link, offloads in (("packet", False), ("udp", True)):
        path = "UDP link, offloads on" if offloads else "packet link, offloads off"
        with pair(offloads=offloads) as bed:
            for size in chosen:
                measure = partial(session.bandwidth, bed, f"--size={size}", link=link)
                gbps = session.medians(rcp=measure, tcp=partial(measure, *TCP))
                yield Line(f"{size:,} B, {path}", "Gb/s", gbps["rcp"], ("TCP", gbps["tcp"]))


def _one_and_many(session, flag, count):
    with pair() as bed:
        for unit, measure in (("M/s", session.message_rate), ("Gb/s", session.bandwidth)):
            got = session.medians(
                one=partial(measure, bed), many=partial(measure, bed, f"--{flag}={count}")
            )
            yield Line(f"{WORK[unit]}, {count} {flag}", unit, got["many"], ("one", got["one"]))


@row
def peers(session):
    """One peer and 64, each sent to in turn."""
    yield from _one_and_many(session, "peers", 64)


@row
def threads(session):
    """One thread and four on one socket, on one core."""
    yield from _one_and_many(session, "threads", 4)


@row
def paced(session):
    """Round trips with pauses between them, with default settings."""
    with pair() as bed:
        for pace in ("100us", "1ms", "10ms"):
            measure = partial(session.round_trip, bed, f"--pace={pace}")
            us = session.medians(
                socket=measure,
                tokio=partial(measure, "--transport=rcp-async"),
                tcp=partial(measure, *TCP),
            )
            for name in ("socket", "tokio"):
                work = f"64 B round trip every {pace}, {name}"
                yield Line(work, "us", us[name], ("TCP", us["tcp"]))


@row
def sweep(session):
    """Draws latency and bandwidth at every size, as sweep.svg."""
    files = [f"--{kind}={session.out}/sweep.{kind}" for kind in ("svg", "csv")]
    with pair() as bed:
        rcp, tcp = session.bench(bed, "sweep", *files, spin=True, time=session.time / 4)["curves"]
    rcp, tcp = rcp["model"], tcp["model"]
    if not (rcp and tcp):
        raise Failure("no line fits the round trips: try a longer --time")
    yield Line("fitted L, spinning, one sweep", "us", rcp["latency_us"], ("TCP", tcp["latency_us"]))
    rcp, tcp = (model["bytes_per_second"] * 8e-9 for model in (rcp, tcp))
    yield Line("fitted W, spinning, one sweep", "Gb/s", rcp, ("TCP", tcp))


@row
def window(session):
    """Draws the window in a 500 Mb/s port, as window.svg.

    Of five seconds, the second has 1% loss and the fourth a rival flow.
    """
    files = [f"--{kind}={session.out}/window.{kind}" for kind in ("svg", "csv")]
    with switch(3) as bed, session.serving([bed[2]]) as (server,):
        bed.limit_downlink(bed[2], "500mbit", queue="128k")
        client = session.start_client(bed[0], "window", server, *files, time=5)
        time.sleep(1)
        with bed.loss(0.01, [bed[2]]):
            time.sleep(1)
        time.sleep(1)
        session.run_client(bed[1], "bw", server, "--size=64KiB", time=1)
        yield Line(
            "bulk through loss and a rival, one run", "Gb/s", json.loads(client.wait())["gbps"]
        )

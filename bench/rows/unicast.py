"""The targets for one sender and one receiver. The link is packet and open unless a row says so."""

import time
from contextlib import contextmanager

from harness import peers
from harness.bed import CLIENT_CORE, pair, switch
from harness.process import Failure
from harness.report import Line, at_least, at_most, takes_at_most, times, within
from harness.rows import row

FLOOR, TCP, UDP = "--transport=raw", "--transport=tcp", "--transport=udp"
MIB = 1 << 20


@row
def round_trip(session):
    """A 64 B round trip with both ends spinning."""
    with pair() as bed:
        us = session.medians(
            rcp=lambda: session.round_trip(bed, spin=True),
            floor=lambda: session.round_trip(bed, FLOOR, spin=True),
            tcp=lambda: session.round_trip(bed, TCP, spin=True),
            sockperf=lambda: peers.sockperf(session, bed, spin=True),
            ucx=lambda: peers.ucx(session, bed, "tcp"),
        )
    work = ("64 B round trip, spinning", "us", us["rcp"])
    yield Line(*work, ("floor", us["floor"]), within(0.5))
    yield Line(*work, ("TCP", us["tcp"]))
    yield Line(*work, ("TCP by sockperf", us["sockperf"]))
    yield Line(*work, ("UCX over TCP", us["ucx"]))


@row
def default_wait(session):
    """A 64 B round trip with default settings, and its CPU time."""
    with pair() as bed:
        got = session.medians(
            rcp=lambda: session.bench(bed, "lat"),
            tcp=lambda: session.bench(bed, "lat", TCP),
            sockperf=lambda: peers.sockperf(session, bed),
        )
    work = ("64 B round trip, default settings", "us", got["rcp"]["rtt_us"]["p50"])
    yield Line(*work, ("TCP", got["tcp"]["rtt_us"]["p50"]), times(10))
    yield Line(*work, ("TCP by sockperf", got["sockperf"]))
    rcp, tcp = (sum(got[name]["cpu_us_per_round_trip"].values()) for name in ("rcp", "tcp"))
    yield Line("CPU time of both ends for each", "us", rcp, ("TCP", tcp))
    rcp, tcp = (sum(got[name]["cpu_cores"].values()) for name in ("rcp", "tcp"))
    yield Line(f"cores kept busy, where TCP keeps {tcp:.2f}", "", rcp)


@row
def message_rate(session):
    """64 B messages by plain send_to."""
    with pair(offloads=True) as bed:
        rate = session.medians(
            rcp=lambda: session.message_rate(bed),
            floor=lambda: session.message_rate(bed, FLOOR),
            tcp=lambda: session.message_rate(bed, TCP),
            zeromq=lambda: peers.zeromq(session, bed),
        )
    work = ("64 B messages, offloads on", "M/s", rate["rcp"])
    yield Line(*work, ("ZeroMQ", rate["zeromq"]))
    yield Line(*work, ("floor", rate["floor"]))
    yield Line(*work, ("TCP, a write each", rate["tcp"]))


@row
def bulk(session):
    """1 MiB messages at MTU 1500 and 9000."""
    for mtu in (1500, 9000):
        with pair(mtu) as bed:
            gbps = session.medians(
                rcp=lambda: session.bandwidth(bed),
                floor=lambda: session.bandwidth(bed, FLOOR),
                tcp=lambda: session.bandwidth(bed, TCP, "--congestion=cubic"),
                iperf3=lambda: peers.iperf3(session, bed),
            )
        work = (f"bulk, MTU {mtu}, offloads off", "Gb/s", gbps["rcp"])
        yield Line(*work, ("floor", gbps["floor"]), times(0.9))
        yield Line(*work, ("TCP", gbps["tcp"]))
        yield Line(*work, ("TCP by iperf3", gbps["iperf3"]))


@row
def udp_link(session):
    """Bulk and 64 B messages on the UDP link, with offloads on."""
    with pair(offloads=True) as bed:
        got = session.medians(
            open=lambda: session.bandwidth(bed, link="udp"),
            keyed=lambda: session.bandwidth(bed, link="udp", keyed=True),
            floor=lambda: session.bandwidth(bed, UDP, link="udp"),
            spinning_floor=lambda: session.bandwidth(bed, UDP, link="udp", spin=True),
            tcp=lambda: session.bandwidth(bed, TCP, "--congestion=cubic", link="udp"),
            iperf3=lambda: peers.iperf3(session, bed),
            rate=lambda: session.message_rate(bed, link="udp"),
            zeromq=lambda: peers.zeromq(session, bed),
        )
    tcp = ("the faster TCP", max(got["tcp"], got["iperf3"] or 0))
    work = "bulk on the UDP link, offloads on"
    yield Line(work, "Gb/s", got["open"], tcp, times(1))
    yield Line(work, "Gb/s", got["open"], ("bare UDP", max(got["floor"], got["spinning_floor"])))
    yield Line(f"{work}, keyed", "Gb/s", got["keyed"], tcp, times(0.65))
    yield Line(
        "64 B messages on the UDP link", "M/s", got["rate"], ("ZeroMQ", got["zeromq"]), times(3)
    )


@row
def lossy_bulk(session):
    """Bulk through a switch that loses 1% and 5% each way."""
    targets = {0.01: 0.85, 0.05: 0.7}
    with switch(2) as bed:

        def losing(share):
            with bed.loss(share):
                return {
                    "rcp": session.bandwidth(bed),
                    "own BBR": session.bandwidth(bed, TCP, "--congestion=bbr"),
                    "BBR": peers.iperf3(session, bed, "bbr"),
                    "CUBIC": peers.iperf3(session, bed, "cubic"),
                }

        def clean():
            # The same rules, which drop nothing, so that their cost is not taken for the loss's.
            with bed.loss(0):
                return {"rcp": session.bandwidth(bed), "floor": session.bandwidth(bed, FLOOR)}

        lossy = {str(share): lambda share=share: losing(share) for share in targets}
        gbps = session.medians(clean=clean, **lossy)
    lossless = gbps["clean"]["rcp"]
    yield Line("bulk through a switch", "Gb/s", lossless, ("floor", gbps["clean"]["floor"]))
    for share, target in targets.items():
        got = gbps[str(share)]
        work = (f"bulk, {share:.0%} loss each way", "Gb/s", got["rcp"])
        yield Line(*work, ("RCP without loss", lossless), times(target))
        yield Line(*work, ("BBR", got["own BBR"]))
        yield from (Line(*work, (f"{name} by iperf3", got[name])) for name in ("BBR", "CUBIC"))


@row
def lossy_round_trip(session):
    """The 99th percentile of round trips with 1% loss each way."""
    with switch(2) as bed, bed.loss(0.01):
        # TCP stalls for 200 ms at each loss, and needs longer to give some hundred samples.
        us = session.medians(
            rcp=lambda: session.round_trip(bed, percentile="p99"),
            tcp=lambda: session.round_trip(bed, TCP, percentile="p99", time=3 * session.time),
        )
    work = "64 B round trip, p99, 1% loss each way"
    yield Line(work, "us", us["rcp"], ("TCP", us["tcp"]), times(500))


PORT_MBPS = 500


def _narrow(bed, host):
    bed.limit_downlink(host, f"{PORT_MBPS}mbit", queue="128k")


def _percent_of_port(gbps):
    return 100 * gbps * 1000 / PORT_MBPS


@row
def incast(session):
    """Eight senders into one 500 Mb/s port with a 128 KiB queue."""
    with switch(10) as bed:
        conductor, receiver, *senders = bed.hosts
        _narrow(bed, receiver)

        def measure():
            with session.serving([receiver]) as sink, session.serving(senders, CLIENT_CORE) as rest:
                words = ["pattern", "incast", *sink, *rest]
                result = session.run_client(conductor, *words, time=2 * session.time)
            sent = sum(sender["frames"] for sender in result["senders"])
            resent = sum(sender["retransmitted_frames"] for sender in result["senders"])
            return result | {"resent": 100 * resent / sent}

        got = session.medians(rcp=measure)["rcp"]
    yield Line(
        "8 into one port: payload", "% of it", _percent_of_port(got["gbps"]), None, at_least(90)
    )
    yield Line("8 into one port: frames resent", "%", got["resent"], None, at_most(3))
    yield Line("8 into one port: Jain index", "", got["jain_index"], None, at_least(0.95))


@row
def sharing(session):
    """One RCP flow and one CUBIC flow into the same port."""
    seconds = 2 * session.time
    with switch(3) as bed:
        _narrow(bed, bed[2])

        def share(measured, rival):
            """The rival starts first and is stopped last, so that the other is never alone."""
            with session.serving([bed[2]]) as (server,):
                with session.start_client(bed[1], "bw", server, *rival, time=60) as other:
                    time.sleep(0.3)
                    result = session.run_client(bed[0], "bw", server, *measured, time=seconds)
                    if not other.is_running:
                        raise Failure(f"the rival flow ended early: {other.log}")
            return _percent_of_port(result["gbps"])

        rcp, cubic = ["--size=64KiB"], ["--size=64KiB", TCP, "--congestion=cubic"]
        got = session.medians(rcp=lambda: share(rcp, cubic), cubic=lambda: share(cubic, rcp))
    yield Line("RCP beside CUBIC in one port", "% of it", got["rcp"], None, at_least(25))
    yield Line("what CUBIC keeps beside RCP", "% of it", got["cubic"], None, at_least(25))


@row
def overtaking(session):
    """64 B round trips on one channel during a 1 GiB message on another."""
    with pair() as bed:

        def measure():
            result = session.bench(bed, "lat", "--beside=1GiB")
            return result | {"frame_us": result["seconds"] * 1e6 / result["frames"]}

        got = session.medians(rcp=measure)["rcp"]
    work = "64 B round trip, p99, during a 1 GiB message"
    yield Line(work, "us", got["rtt_us"]["p99"], ("200 frames", 200 * got["frame_us"]), times(1))


@row
def same_host(session):
    """Both ends on one host."""
    with pair(offloads=True) as bed:
        here = [bed[0], bed[0]]
        got = session.medians(
            us=lambda: session.round_trip(here, spin=True),
            ucx=lambda: peers.ucx(session, here, "sm"),
            gbps=lambda: session.bandwidth(here),
            tcp=lambda: session.bandwidth(here, TCP, "--congestion=cubic"),
            iperf3=lambda: peers.iperf3(session, here),
        )
    work = "64 B round trip on one host, spinning"
    yield Line(work, "us", got["us"], ("UCX shared memory", got["ucx"]), within(0.5))
    tcp = ("the faster loopback TCP", max(got["tcp"], got["iperf3"] or 0))
    yield Line("bulk on one host", "Gb/s", got["gbps"], tcp, times(2))


def _against(session, bed, flags):
    """Round trip and bulk with these flags and without."""
    return session.medians(
        us=lambda: session.round_trip(bed, spin=True, **flags),
        plain_us=lambda: session.round_trip(bed, spin=True),
        gbps=lambda: session.bandwidth(bed, **flags),
        plain_gbps=lambda: session.bandwidth(bed),
    )


@row
def keyed(session):
    """What a key costs on the packet link."""
    with pair() as bed:
        got = _against(session, bed, {"keyed": True})
    work = "64 B round trip, spinning, keyed"
    yield Line(work, "us", got["us"], ("open", got["plain_us"]), within(0.7))
    yield Line("bulk, keyed", "Gb/s", got["gbps"], ("open", got["plain_gbps"]), times(0.9))


@row
def xdp(session):
    """The xdp link beside the packet link. It needs real root."""
    with pair() as bed:
        got = _against(session, bed, {"link": "xdp"})
    work = "64 B round trip, spinning, xdp link"
    yield Line(work, "us", got["us"], ("packet link", got["plain_us"]), times(1))
    yield Line("bulk, xdp link", "Gb/s", got["gbps"], ("packet link", got["plain_gbps"]), times(1))


@row
def shared_core(session):
    """Both ends on one core, with default settings."""
    one = {"server_core": CLIENT_CORE}
    with pair() as bed:
        got = session.medians(
            us=lambda: session.round_trip(bed, **one),
            tcp_us=lambda: session.round_trip(bed, TCP, **one),
            gbps=lambda: session.bandwidth(bed, **one),
            tcp_gbps=lambda: session.bandwidth(bed, TCP, "--congestion=cubic", **one),
            floor_gbps=lambda: session.bandwidth(bed, FLOOR, **one),
        )
    yield Line("64 B round trip on one core", "us", got["us"], ("TCP", got["tcp_us"]), times(1))
    work = "bulk on one core, offloads off"
    yield Line(work, "Gb/s", got["gbps"], ("TCP", got["tcp_gbps"]), times(1))
    yield Line(work, "Gb/s", got["gbps"], ("floor", got["floor_gbps"]))


@row
def idle(session):
    """A server with one idle peer."""
    with pair() as bed:
        got = session.medians(rcp=lambda: session.bench(bed, "idle", "--peers=1", time=2))["rcp"]
    yield Line("idle server", "% of a core", 100 * got["server_cpu_cores"], None, at_most(0.1))
    resident = got["server_resident_bytes"] / MIB
    yield Line("a whole process with one socket", "MiB", resident, None, at_most(32))


#: The idle peers come from two processes, since one may not be allowed enough open files.
HALF = 5000


@row
def many_peers(session):
    """What 10,000 idle peers cost a server, and its other clients."""
    with pair() as bed:

        @contextmanager
        def crowd(server, count):
            with session.start_client(
                bed[0], "idle", server, f"--peers={count}", time=60
            ) as process:
                yield process.wait_for_text("are idle")

        def idle_cost():
            with session.serving([bed[1]]) as (server,), crowd(server, HALF):
                return session.run_client(bed[0], "idle", server, f"--peers={HALF}", time=2)

        def round_trip_among(half):
            with session.serving([bed[1]]) as (server,), crowd(server, half), crowd(server, half):
                return session.run_client(bed[0], "lat", server)["rtt_us"]["p50"]

        got = session.medians(
            idle=idle_cost, few=lambda: round_trip_among(1), many=lambda: round_trip_among(HALF)
        )
    each, cores = got["idle"]["server_bytes_per_peer"] / 1024, got["idle"]["server_cpu_cores"]
    yield Line("memory for each of 10,000 idle peers", "KiB", each, None, at_most(4))
    yield Line("server with 10,000 idle peers", "% of a core", 100 * cores)
    work = "64 B round trip among 10,000 idle peers"
    yield Line(work, "us", got["many"], ("among two", got["few"]), takes_at_most(1.1))

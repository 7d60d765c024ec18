"""The library's groups, keyed: one sender on one core, and all its receivers on another."""

from harness.bed import switch
from harness.report import Line, times
from harness.rows import row


def _fanout(session, bed, transport):
    return session.bench(bed, "mcast", f"--transport={transport}", keyed=True)["results"][0]


@row
def group_of_8(session):
    """Throughput and round trips to 8 receivers, clean and with 1% loss at each."""
    with switch(9) as bed:

        def measure(transport, loss=0):
            with bed.loss(loss, bed[1:]):
                return _fanout(session, bed, transport)

        got = session.medians(
            rcp=lambda: measure("rcp"),
            floor=lambda: measure("raw"),
            tcp=lambda: measure("tcp"),
            lossy=lambda: measure("rcp", loss=0.01),
        )
    gbps = {name: result["gbps_each"] for name, result in got.items()}
    work = "to each of 8"
    yield Line(work, "Gb/s", gbps["rcp"], ("floor", gbps["floor"]), times(0.8))
    yield Line(work, "Gb/s", gbps["rcp"], ("a TCP stream each", gbps["tcp"]))
    clean = ("RCP without loss", gbps["rcp"])
    yield Line(f"{work}, 1% loss at each", "Gb/s", gbps["lossy"], clean, times(0.8))
    rcp, tcp = (got[name]["round_trips"]["last"]["rtt_us"]["p50"] for name in ("rcp", "tcp"))
    yield Line("64 B to 8, until the last echo", "us", rcp, ("a TCP stream each", tcp))

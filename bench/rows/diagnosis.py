"""What it costs a program to be looked into."""

from contextlib import contextmanager

from harness.bed import CLIENT_CORE, SERVER_CORE, pair
from harness.process import Failure
from harness.report import Line, takes_at_most, times
from harness.rows import row

POLLS_PER_SECOND = 10
#: The most that being asked may cost.
COST = 1.05


@contextmanager
def _polling(session, bed, sees):
    """Runs `rcp-ctl stat` again and again on both hosts, each on the core of its end.

    Unless it `sees`, it does so in an empty network namespace: it takes CPU time from the end as
    ever, but asks it nothing.
    """
    loop = f'while :; do "$0" stat --json & sleep {1 / POLLS_PER_SECOND}; done'
    aside = [] if sees else ["unshare", "--net"]
    command = [*aside, "sh", "-c", loop, session.program("rcp-ctl")]
    with (
        bed[0].start(*command, core=CLIENT_CORE) as near,
        bed[1].start(*command, core=SERVER_CORE) as far,
    ):
        pollers = [poller.wait_for_text('"processes"') for poller in (near, far)]
        yield
        if any(('"window_frames"' in poller.output) != sees for poller in pollers):
            raise Failure(f"stat {'never saw' if sees else 'saw'} the flow; is --time too short?")


@row
def stat(session):
    """Round trips and 64 B messages while `rcp-ctl stat` asks each end ten times a second."""
    with pair() as bed:

        def measure(sees):
            with _polling(session, bed, sees):
                us = session.bench(bed, "lat", spin=True)["rtt_us"]
            with _polling(session, bed, sees):
                return us | {"rate": session.message_rate(bed)}

        got = session.medians(asked=lambda: measure(True), unasked=lambda: measure(False))

    def figures(name):
        return got["asked"][name], ("stat sees no socket", got["unasked"][name])

    polled = f"stat {POLLS_PER_SECOND} times a second"
    # So few disturbances cannot move the median, but each counts in the mean.
    for name, label in (("p50", "median"), ("mean", "mean")):
        work = f"64 B round trip, spinning, {label}, {polled}"
        yield Line(work, "us", *figures(name), takes_at_most(COST))
    yield Line(f"64 B messages, {polled}", "M/s", *figures("rate"), times(1 / COST))

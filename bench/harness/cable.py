"""Two hosts on a long cable, which a process of its own carries the frames of."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .bed import Bed
from .process import SCRATCH, Process, run


@dataclass(frozen=True)
class Cable:
    """What happens in each direction. Times are in milliseconds."""

    mbps: int
    round_trip: float
    queue_kb: int = 512
    #: Whether the queue is the burst of a policer instead.
    is_policed: bool = False
    loss: float = 0
    #: The most extra delay, with the order of frames kept, and not.
    jitter: float = 0
    reordering: float = 0
    #: The round trip after `LongPair.rerouted`.
    later_round_trip: float = 0


@dataclass
class LongPair:
    hosts: Bed
    _carrier: Process

    @contextmanager
    def rerouted(self, after: float) -> Iterator[None]:
        """Has the cable take its later round trip from so many seconds on, until the block ends."""
        timer = threading.Timer(after, self._swap_routes)
        timer.start()
        try:
            yield
        finally:
            timer.join()
            self._swap_routes()

    def _swap_routes(self) -> None:
        os.kill(self._carrier.pid, signal.SIGUSR1)


@contextmanager
def long_pair(cable: Cable) -> Iterator[LongPair]:
    one_way = [cable.jitter, cable.reordering, cable.round_trip / 2, cable.later_round_trip / 2]
    settings = [cable.mbps, cable.queue_kb * 1000, int(cable.is_policed), cable.loss]
    settings += [millis * 1000 for millis in one_way]
    # A real cable does not wait for a core.
    command = ["nice", "--adjustment=-15", str(_compiled("cable")), *map(str, settings)]
    bed = Bed(2)
    with bed._namespaces(), Process(command, "cable") as carrier:
        carrier.wait_for_text("ready")
        for tap, host in zip(("near", "far"), bed.hosts, strict=True):
            run("ip", "link", "set", tap, "netns", host.name, "name", "eth0", "txqueuelen", 10_000)
        bed._bring_up(offloads=True)
        yield LongPair(bed, carrier)


@contextmanager
def small_buffers() -> Iterator[None]:
    """Commands that start in this block get the socket buffers of an untuned kernel."""
    os.environ["LD_PRELOAD"] = str(_compiled("small-buffers", "-shared", "-fPIC"))
    try:
        yield
    finally:
        del os.environ["LD_PRELOAD"]


def _compiled(name: str, *flags: str) -> Path:
    program: Path = SCRATCH / name
    if not program.exists():
        run("cc", "-O2", *flags, Path(__file__).with_name(f"{name}.c"), "-o", program)
    return program

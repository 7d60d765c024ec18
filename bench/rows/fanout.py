"""`rcp-cast` on a switch: with a key, no tuning flag, files in memory, the whole command timed."""

import os
import random
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness import copies
from harness.bed import switch
from harness.process import SCRATCH
from harness.report import Line, at_most, takes_at_most, times
from harness.rows import row

MIB = 1 << 20
IMAGE_BYTES = 128 * MIB
#: Runs a command, and says how much memory it ever had.
PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


@contextmanager
def random_file(size, folder=SCRATCH):
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        for offset in range(0, size, MIB):
            file.write(os.urandom(min(MIB, size - offset)))
        file.flush()
        yield Path(file.name)


@contextmanager
def random_tree(files):
    """Files of 0 to 4 KiB, a hundred in each folder."""
    sizes = random.Random(1)
    with tempfile.TemporaryDirectory(dir=SCRATCH) as tree:
        for number in range(files):
            folder = Path(tree, str(number // 100))
            folder.mkdir(exist_ok=True)
            (folder / f"file-{number}").write_bytes(os.urandom(sizes.randrange(4096)))
        yield Path(tree)


def race(session, bed, image, **others):
    return session.medians(
        rcp=lambda: copies.rcp(session, bed.hosts, image),
        uftp=lambda: copies.uftp(session, bed.hosts, image),
        udpcast=lambda: copies.udpcast(session, bed.hosts, image),
        **others,
    )


@row
def cast(session):
    """128 MiB to 8 receivers."""
    with switch(9) as bed, random_file(IMAGE_BYTES) as image:
        took = race(session, bed, image, tcp=lambda: copies.tcp(bed.hosts, image))
    work = ("128 MiB to 8 receivers", "s", took["rcp"])
    yield Line(*work, ("uftp", took["uftp"]), times(2.5))
    yield Line(*work, ("udpcast", took["udpcast"]))
    yield Line(*work, ("8 TCP copies", took["tcp"]))


@row
def cast_loss(session):
    """128 MiB to 8 receivers, with 1% loss at each."""
    with switch(9) as bed, random_file(IMAGE_BYTES) as image:

        def lossy(copy):
            with bed.loss(0.01, bed.hosts[1:]):
                return copy(session, bed.hosts, image)

        took = session.medians(
            clean=lambda: copies.rcp(session, bed.hosts, image),
            rcp=lambda: lossy(copies.rcp),
            # A peer that is left out would lose no frame, which `loss` takes for a failure.
            uftp=lambda: lossy(copies.uftp) if session.with_peers else None,
            udpcast=lambda: lossy(copies.udpcast) if session.with_peers else None,
        )
    work = ("128 MiB to 8, 1% loss at each", "s", took["rcp"])
    yield Line(*work, ("without loss", took["clean"]), takes_at_most(1.25))
    yield Line(*work, ("uftp", took["uftp"]))
    yield Line(*work, ("udpcast", took["udpcast"]))


@row
def cast_uplink(session):
    """128 MiB to 8 receivers from behind a 300 Mb/s uplink, without loss and with 1%."""
    floor = ("bare full frames, computed", IMAGE_BYTES * 8 * 1514 / 1500 / 300e6)
    with switch(9) as bed, random_file(IMAGE_BYTES) as image:
        bed.limit_uplink(bed[0], "300mbit")

        def lossy():
            with bed.loss_on_arrival(0.01, bed.hosts[1:]):
                return copies.rcp(session, bed.hosts, image)

        took = race(session, bed, image, lossy=lossy)
        tcp = copies.tcp(bed.hosts, image) if session.with_peers else None
    work = ("128 MiB to 8, 300 Mb/s uplink", "s", took["rcp"])
    yield Line(*work, floor, takes_at_most(1.1))
    yield Line(*work, ("uftp", took["uftp"]))
    yield Line(*work, ("udpcast", took["udpcast"]))
    yield Line(*work, ("8 TCP copies, once", tcp))
    yield Line("the same, 1% loss at each", "s", took["lossy"], floor, takes_at_most(1.17))


@row
def cast_repair(session):
    """What 32 receivers with 1% loss at each cost the sender."""
    size = IMAGE_BYTES // 4
    with switch(33) as bed, random_file(size) as image:

        def cost():
            before = bed[0].sent("bytes")
            with bed.loss(0.01, bed.hosts[1:]):
                copies.rcp(session, bed.hosts, image)
            return (bed[0].sent("bytes") - before) / size

        sent = session.medians(rcp=cost)["rcp"]
    yield Line("32 MiB to 32, 1% loss at each: bytes sent per byte", "", sent, target=at_most(1.12))


@row
def cast_straggler(session):
    """128 MiB to 8 receivers, one of which gets a tenth of the others' speed."""
    with random_file(IMAGE_BYTES) as image:

        def others(slow_bits_per_second=None):
            with switch(9) as bed:
                if slow_bits_per_second:
                    bed.limit_downlink(bed[8], f"{slow_bits_per_second:.0f}bit")
                return copies.rcp(session, bed.hosts, image, skip=1)

        tenth = IMAGE_BYTES * 8 / others() / 10
        took = session.medians(even=others, uneven=lambda: others(tenth))
    work = "128 MiB to 7, while an 8th has a tenth of the speed"
    yield Line(work, "s", took["uneven"], ("all alike", took["even"]), takes_at_most(1.3))


@row
def cast_tree(session):
    """50,000 files of 0 to 4 KiB, in 500 folders, to 8 receivers."""
    with switch(9) as bed, random_tree(50_000) as tree:
        took = session.medians(
            rcp=lambda: copies.rcp(session, bed.hosts, tree),
            local=lambda: copies.local(bed.hosts, tree),
        )
    beside = ("8 local `cp -a`", took["local"])
    yield Line("50,000 files of 0-4 KiB to 8", "s", took["rcp"], beside, takes_at_most(1.5))


@row
def cast_small(session):
    """A 1 KiB file to 8 waiting receivers."""
    with switch(9) as bed, random_file(1024) as note:
        took = race(session, bed, note)
    work = ("1 KiB to 8 waiting receivers", "s", took["rcp"])
    yield Line(*work, target=at_most(0.3))
    yield Line(*work, ("uftp", took["uftp"]))
    yield Line(*work, ("udpcast", took["udpcast"]))


@row
def cast_memory(session):
    """Peak memory for a 5 GiB file on disk, to a folder and two standard outputs. Measured once."""
    watched = [sys.executable, "-c", PEAK_MEMORY]
    receive = [*watched, session.program("rcp-cast"), "recv", "--key", session.key]
    with switch(4) as bed, tempfile.TemporaryDirectory(dir=session.out) as disk:
        with random_file(5120 * MIB, disk) as image:
            places = [Path(disk) / "copy", "-", "-"]
            receivers = [host.start(*receive, to) for host, to in zip(bed.hosts[1:], places)]
            sender = float(bed[0].run(*watched, *copies.rcp_send(session, bed.hosts, image)))
            receiver = max(float(receiver.wait()) for receiver in receivers)
    yield Line("5 GiB file: the sender's peak memory", "MiB", sender, target=at_most(256))
    yield Line("the largest receiver's", "MiB", receiver, target=at_most(256))

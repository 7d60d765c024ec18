"""Counts the user-space instructions of `rcp-bench ping-pong`, with callgrind.

Callgrind writes out its count whenever one of a few functions is entered. That cuts the
run into stretches, from which each answer's cost is read off. The median is exact, since the
program sees a clock that does not depend on how slowly it runs.
"""

import re
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .bed import Host
from .process import SCRATCH, Failure, run

# A letter for each function whose start ends a stretch.
_EVENTS = {
    "--dump-before=rcp_cli::bench::ping_pong::answer": "A",
    "--dump-before=rcp_cli::bench::ping_pong::poll_empty": "P",
} | {f"--dump-before={name}": "S" for name in ("send", "sendto", "sendmsg", "sendmmsg", "syscall")}
#: The stretches of an answer that sends one frame, and of two polls that send none.
_TURN = re.compile("(?<=A)SPPA")
_STRETCH = re.compile(r"^desc: Trigger: (.*?)$.*?^totals: (\d+)", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Instructions:
    """What one end executes for one round trip."""

    #: From the start of the receive to the system call that sends the answer.
    before: int
    #: From there to the end of the send, and what it leaves for the next call to do.
    after: int

    @property
    def total(self) -> int:
        return self.before + self.after


def count(host: Host, command: Sequence[object]) -> Instructions:
    """Runs `command` on `host`, and returns the cost of its usual answer."""
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        clock, profile = Path(folder, "clock.so"), Path(folder, "profile")
        run("cc", "-O2", "-shared", "-fPIC", Path(__file__).with_name("step-clock.c"), "-o", clock)
        valgrind = ["valgrind", "--tool=callgrind", f"--callgrind-out-file={profile}"]
        options = ["--separate-threads=yes", "--dump-line=no", *_EVENTS]
        host.run(*valgrind, *options, *command, env={"LD_PRELOAD": clock})
        # They are named profile.PART-THREAD.
        parts = {int(part.suffix[1:-3]): part for part in Path(folder).glob("profile.*-01")}
        return usual_answer("".join(parts[number].read_text() for number in sorted(parts)))


def usual_answer(profile: str) -> Instructions:
    """The median over the second half of the turns, by when everything is warm."""
    stretches = _STRETCH.findall(profile)
    events = "".join(_EVENTS.get(trigger, "?") for trigger, _ in stretches)
    counts = [int(instructions) for _, instructions in stretches]
    turns = [counts[turn.start() : turn.end()] for turn in _TURN.finditer(events)]
    if not turns or len(turns) < events.count("A") / 2:
        raise Failure(f"most answers are not one system call each: the run ends {events[-60:]!r}")
    befores, afters = [], []
    for before, after, first_poll, second_poll in turns[len(turns) // 2 :]:
        befores.append(before)
        afters.append(after + first_poll - second_poll)
    return Instructions(statistics.median_low(befores), statistics.median_low(afters))

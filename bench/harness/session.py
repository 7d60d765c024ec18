"""One run of the script: its settings, its repeats, and RCP's commands."""

import json
import statistics
import sys
from contextlib import ExitStack, contextmanager
from functools import cached_property

from . import bed
from .bed import CLIENT_CORE, SERVER_CORE
from .process import SCRATCH, run


class Session:
    def __init__(self, arguments):
        self.repeats = arguments.repeats
        self.time = arguments.time
        self.with_peers = not arguments.no_peers
        self.out = arguments.out.resolve()
        self._bin = arguments.bin.resolve()
        bed.verbose = arguments.verbose

    def program(self, name):
        return self._bin / name

    @cached_property
    def key(self):
        """The file of a throwaway cluster key."""
        run(self.program("rcp-ctl"), "keygen", SCRATCH / "key")
        return SCRATCH / "key"

    def medians(self, **contenders):
        """Calls each function in turn, again and again, and returns the median of each.

        Taking turns spreads the machine's moods over them all. A function returns a number, a
        dictionary of results, or `None` if it is left out.
        """
        repeats = {name: [] for name in contenders}
        for _ in range(self.repeats):
            for name, measure in contenders.items():
                repeats[name].append(measure())
                if bed.verbose:
                    print(f"{name}: {repeats[name][-1]}", file=sys.stderr)
        return {name: _median(results) for name, results in repeats.items()}

    def flags(self, link="packet", keyed=False, spin=False, interfaces=()):
        """What both ends must agree on. With `link=None` they have the default link."""
        flags = ["--key", self.key] if keyed else ["--open"]
        flags += ["--link", link] if link else []
        flags += ["--interface", ",".join(interfaces)] if interfaces else []
        return flags + (["--spin"] if spin else [])

    @contextmanager
    def serving(self, hosts, core=SERVER_CORE, **flags):
        """Runs `rcp-bench server` on each host, and yields their addresses."""
        command = [self.program("rcp-bench"), "server", *self.flags(**flags)]
        with ExitStack() as stack:
            for server in [stack.enter_context(host.start(*command, core=core)) for host in hosts]:
                server.wait_for_text("listening on")
            by_ip = flags.get("link") == "udp"
            yield [f"{host.ip if by_ip else host.name}:7000" for host in hosts]

    def start_client(self, host, *words, time=None, core=CLIENT_CORE, **flags):
        """Starts a measurement of `rcp-bench`, whose output is JSON."""
        seconds = f"--time={round((time or self.time) * 1e6)}us"
        command = [self.program("rcp-bench"), *words, seconds, "--json", *self.flags(**flags)]
        return host.start(*command, core=core)

    def run_client(self, host, *words, **options):
        """The same to its end. Returns the JSON."""
        return json.loads(self.start_client(host, *words, **options).wait())

    def bench(self, hosts, *words, time=None, server_core=SERVER_CORE, **flags):
        """Measures from the first host to fresh servers on the others, and returns the JSON."""
        with self.serving(hosts[1:], core=server_core, **flags) as servers:
            return self.run_client(hosts[0], *words, *servers, time=time, **flags)

    def round_trip(self, hosts, *words, percentile="p50", **options):
        """In microseconds."""
        return self.bench(hosts, "lat", *words, **options)["rtt_us"][percentile]

    def message_rate(self, hosts, *words, **options):
        """In millions a second."""
        return self.bench(hosts, "rate", *words, **options)["messages_per_second"] / 1e6

    def bandwidth(self, hosts, *words, **options):
        """In Gb/s."""
        return self.bench(hosts, "bw", *words, **options)["gbps"]


def _median(results):
    if isinstance(results[0], dict):
        return {key: _median([result[key] for result in results]) for key in results[0]}
    is_number = all(isinstance(result, (int, float)) for result in results)
    return statistics.median(results) if is_number else None

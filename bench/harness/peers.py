"""The programs of other projects, each from the first of two hosts to the second."""

import functools
import json
import math
import re
from pathlib import Path

from .bed import CLIENT_CORE, SERVER_CORE
from .process import SCRATCH, Failure, run

PORT = 5201


def peer(measure):
    """Has a measurement return `None` when the peers are left out."""

    @functools.wraps(measure)
    def unless_left_out(session, *arguments, **options):
        return measure(session, *arguments, **options) if session.with_peers else None

    return unless_left_out


def _exchange(hosts, server, client, server_core=SERVER_CORE, env=None):
    """Runs `client` to its end while `server` listens, and returns its output."""
    with hosts[1].start(*server, core=server_core, env=env) as listener:
        listener.wait_for_tcp_port(PORT)
        return hosts[0].run(*client, core=CLIENT_CORE, env=env)


def _number(pattern, text):
    found = re.search(pattern, text, re.MULTILINE)
    if not found:
        raise Failure(f"no figure in: {text[-1000:]}")
    return float(found[1])


@peer
def sockperf(session, hosts, spin=False, server_core=SERVER_CORE):
    """The median round trip of 64 bytes over TCP, in microseconds."""
    common = ["--tcp", "--ip", hosts[1].ip, "--port", PORT, *(["--nonblocked"] if spin else [])]
    seconds = math.ceil(session.time)
    client = ["ping-pong", *common, "--msg-size=64", "--full-rtt", f"--time={seconds}"]
    server = ["server", *common, "--uc-reuseaddr"]
    output = _exchange(hosts, ["sockperf", *server], ["sockperf", *client], server_core)
    return _number(r"percentile 50\.000 = *([\d.]+)", output)


@peer
def ucx(session, hosts, transports):
    """The median round trip of 64 bytes over these transports of UCX's, which spins."""
    rounds = math.ceil(session.time * (100_000 if transports == "tcp" else 1_000_000))
    program = ["ucx_perftest", "-p", PORT]
    client = [*program, hosts[1].ip, "-t", "tag_lat", "-s", 64, "-n", rounds, "-w", 1000, "-f"]
    env = {"UCX_TLS": transports, **({"UCX_NET_DEVICES": "eth0"} if transports == "tcp" else {})}
    # Its figures are for one way.
    return 2 * _number(rf"^\D*{rounds} +([\d.]+)", _exchange(hosts, program, client, env=env))


@peer
def iperf3(session, hosts, congestion="cubic", time=None, server_core=SERVER_CORE):
    """What TCP's receiver got, in Gb/s."""
    seconds = math.ceil(time or session.time)
    client = ["--client", hosts[1].ip, "--time", seconds, "--congestion", congestion, "--json"]
    program = ["iperf3", "--port", PORT]
    result = json.loads(_exchange(hosts, [*program, "--server"], [*program, *client], server_core))
    if "error" in result:
        raise Failure(f"iperf3: {result['error']}")
    return result["end"]["sum_received"]["bits_per_second"] / 1e9


@peer
def zeromq(session, hosts):
    """Millions of 64-byte messages a second, from PUSH to PULL over TCP."""
    program = SCRATCH / "zeromq-rate"
    if not program.exists():
        run("cc", "-O2", Path(__file__).with_name("zeromq-rate.c"), "-o", program, "-lzmq")
    address = f"tcp://{hosts[1].ip}:{PORT}"
    with hosts[1].start(program, "pull", address, core=SERVER_CORE) as receiver:
        receiver.wait_for_tcp_port(PORT)
        hosts[0].run(program, "push", address, session.time, core=CLIENT_CORE)
        return float(receiver.wait()) / 1e6

"""The test bed: hosts in private network namespaces, on one cable or on a switch."""

import os
import re
import select
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

#: In memory, and gone with the script.
SCRATCH = Path("/run/scratch")
#: No command may take longer, in seconds.
PATIENCE = 180

_ENTERED = "BENCH_ENTERED"
_CORES = sorted(os.sched_getaffinity(0))
#: Where senders and receivers run.
CLIENT_CORE, SERVER_CORE = _CORES[0], _CORES[min(1, len(_CORES) - 1)]

verbose = False


class Failure(Exception):
    """Something could not be set up or measured."""


def is_entered():
    return os.getpid() == 1 and _ENTERED in os.environ


def enter(command):
    """Replaces this process with `command`, in namespaces whose processes all end with it."""
    unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if os.geteuid() != 0:
        unshare.append("--map-root-user")
    prepare = f'mount -t tmpfs bed /run && mkdir {SCRATCH} && exec "$@"'
    # The user's own settings are for another network.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RCP_")}
    words = [*unshare, "sh", "-c", prepare, "sh", *map(str, command)]
    os.execvpe("unshare", words, environment | {_ENTERED: "1"})


def run(*command, input=None):
    """Runs a command to its end, and returns its standard output."""
    words = list(map(str, command))
    done = subprocess.run(words, input=input, capture_output=True, text=True, timeout=PATIENCE)
    if done.returncode != 0:
        raise Failure(f"`{shlex.join(words)}` failed: {done.stderr.strip()}")
    return done.stdout


class Process:
    """A command in the background. Its output goes to files, so that it never waits for us."""

    def __init__(self, words, title):
        self.title = title
        self._output, self._errors = (tempfile.TemporaryFile(dir=SCRATCH) for _ in range(2))
        streams = dict(stdin=subprocess.DEVNULL, stdout=self._output, stderr=self._errors)
        self._child = subprocess.Popen(words, **streams)
        self.pid = self._child.pid

    @property
    def output(self):
        return _contents(self._output)

    @property
    def log(self):
        return self.output + _contents(self._errors)

    @property
    def is_running(self):
        return self._child.poll() is None

    def wait(self, patience=PATIENCE):
        """Waits for it to succeed, and returns its standard output."""
        # Unlike `Popen.wait` with a timeout, this does not poll, which would disturb a core.
        if self.is_running and not _ends_within(self.pid, patience):
            self.stop()
            raise Failure(f"`{self.title}` did not end within {patience} s")
        if self._child.wait() != 0:
            raise Failure(f"`{self.title}` failed: {self.log.strip()[-1000:]}")
        return self.output

    def wait_until(self, is_ready):
        deadline = time.monotonic() + PATIENCE
        while not is_ready():
            if not self.is_running or time.monotonic() > deadline:
                raise Failure(f"`{self.title}` did not start: {self.log.strip()[-1000:]}")
            time.sleep(0.005)
        return self

    def wait_for_text(self, text):
        return self.wait_until(lambda: text in self.log)

    def wait_for_tcp_port(self, port):
        listening = re.compile(rf":{port:04X} 0+:0000 0A")
        tables = [Path(f"/proc/{self.pid}/net/{name}") for name in ("tcp", "tcp6")]
        return self.wait_until(lambda: any(listening.search(_text(table)) for table in tables))

    def stop(self):
        self._child.kill()
        self._child.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def _contents(file):
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")


def _text(path):
    try:
        return path.read_text()
    except OSError:
        return ""


def _ends_within(pid, seconds):
    with open(os.pidfd_open(pid)) as process:
        return bool(select.select([process], [], [], seconds)[0])


class Host:
    """A namespace with a host name, and one interface, `eth0`."""

    def __init__(self, number):
        self.name = f"h{number}"
        self.ip = f"198.18.0.{number + 1}"
        self.mac = f"02:00:00:00:00:{number + 1:02x}"
        #: The switch's end of its cable.
        self.port = f"port{number}"
        self._processes = []

    def start(self, *command, core=None, env=None):
        """Starts a command here, perhaps on one core. It ends with the bed at the latest."""
        settings = [f"{name}={value}" for name, value in (env or {}).items()]
        words = [*(["env", *settings] if settings else []), *map(str, command)]
        title = shlex.join(words)
        if verbose:
            print(f"{self.name}$ {title}", file=sys.stderr)
        pinned = [] if core is None else ["taskset", "--cpu-list", str(core)]
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', self.name]
        self._processes.append(Process([*_inside(self.name), *named, *pinned, *words], title))
        return self._processes[-1]

    def run(self, *command, **options):
        """Runs a command here to its end, and returns its standard output."""
        return self.start(*command, **options).wait()

    def sent(self, unit):
        """The kernel's count of the `bytes` or `packets` that this host has sent."""
        return int(run(*_inside(self.name), "cat", f"/sys/class/net/eth0/statistics/tx_{unit}"))


def _inside(namespace):
    return ["ip", "netns", "exec", namespace]


def _batch(tool, namespace, *commands):
    run(tool, "-netns", namespace, "-batch", "-", input="\n".join(commands) + "\n")


class Bed:
    """Hosts, reached by index. Make one with `pair` or `switch`."""

    _SWITCH = "switch"

    def __init__(self, count):
        self.hosts = [Host(number) for number in range(count)]

    def __getitem__(self, index):
        return self.hosts[index]

    @contextmanager
    def loss(self, share, hosts=None):
        """Has the switch drop this share of the frames for each host, each on its own."""
        rule = f"numgen random mod 100000 < {round(share * 100000)} counter drop;"
        chains = (
            f"chain {port} {{ type filter hook egress device {port} priority 0; {rule} }};"
            for port in (host.port for host in hosts or self.hosts)
        )
        nft = [*_inside(self._SWITCH), "nft"]
        run(*nft, "--file", "-", input=f"table netdev loss {{ {' '.join(chains)} }}\n")
        try:
            yield
            if share and not re.search(r"counter packets [1-9]", run(*nft, "list", "ruleset")):
                raise Failure("the switch was to lose frames, and lost none")
        finally:
            run(*nft, "flush", "ruleset")

    @contextmanager
    def loss_on_arrival(self, share, hosts):
        """Like `loss`, but in the hosts: frames that passed `limit_uplink` skip egress hooks."""
        rule = f"numgen random mod 100000 < {round(share * 100000)} counter drop;"
        chain = f"chain in {{ type filter hook ingress device eth0 priority 0; {rule} }};"
        nfts = [[*_inside(host.name), "nft"] for host in hosts]
        for nft in nfts:
            run(*nft, "--file", "-", input=f"table netdev loss {{ {chain} }}\n")
        try:
            yield
            for nft in nfts:
                if not re.search(r"counter packets [1-9]\d", run(*nft, "list", "ruleset")):
                    raise Failure("a host was to lose frames, and lost next to none")
        finally:
            for nft in nfts:
                run(*nft, "flush", "ruleset")

    def limit_downlink(self, host, rate, queue="512k"):
        """Limits what the switch sends to the host. Rates and sizes are as `tc` writes them."""
        self._limit(host.port, rate, queue)

    def limit_uplink(self, host, rate, queue="512k"):
        """Limits what the switch takes from the host, which gets no back-pressure from that."""
        detour = f"from{host.port}"
        _batch("ip", self._SWITCH, f"link add {detour} up type ifb")
        redirect = f"u32 match u32 0 0 action mirred egress redirect dev {detour}"
        ingress = f"qdisc add dev {host.port} ingress"
        _batch("tc", self._SWITCH, ingress, f"filter add dev {host.port} ingress {redirect}")
        self._limit(detour, rate, queue)

    def _limit(self, device, rate, queue):
        bucket = f"tbf rate {rate} burst 32k limit {queue}"
        _batch("tc", self._SWITCH, f"qdisc replace dev {device} root {bucket}")

    @contextmanager
    def _namespaces(self):
        for name in [self._SWITCH, *(host.name for host in self.hosts)]:
            run("ip", "netns", "add", name)
            # Neither IPv6's chatter nor a firewall on the bridge is part of any measurement.
            quiet = ["net.ipv6.conf.default.disable_ipv6=1"]
            quiet += [f"net.bridge.bridge-nf-call-{kind}tables=0" for kind in ("ip", "ip6", "arp")]
            run(*_inside(name), "sysctl", "--ignore", "--write", *quiet)
        try:
            yield
        finally:
            for host in self.hosts:
                for process in host._processes:
                    process.stop()
            run("ip", "-all", "netns", "delete")

    def _bring_up(self, offloads):
        for host in self.hosts:
            _batch(
                "ip",
                host.name,
                "link set lo up",
                f"link set eth0 address {host.mac} up",
                f"address add {host.ip}/24 broadcast + dev eth0",
                "route add 224.0.0.0/4 dev eth0",
            )
            if not offloads:
                segmentation = ["tso", "off", "tx-udp-segmentation", "off"]
                run(*_inside(host.name), "ethtool", "--offload", "eth0", *segmentation)
        # The kernel takes up to a second to start using a link, unless it is asked about it.
        for host in self.hosts:
            _batch("ip", host.name, "link show eth0")


@contextmanager
def pair(mtu=1500, offloads=False):
    """Two hosts on one cable.

    With `offloads`, TCP and UDP cross it 64 KiB at a time. Without, they are cut into frames
    first, as they are on a real cable.
    """
    bed = Bed(2)
    with bed._namespaces():
        _batch("ip", "h0", f"link add eth0 mtu {mtu} type veth peer eth0 mtu {mtu} netns h1")
        bed._bring_up(offloads)
        yield bed


@contextmanager
def switch(count, mtu=1500, offloads=False):
    """Hosts on a bridge that floods multicast."""
    bed = Bed(count)
    with bed._namespaces():
        commands = ["link add bridge0 up type bridge mcast_snooping 0"]
        for host in bed.hosts:
            cable = f"type veth peer eth0 mtu {mtu} netns {host.name}"
            commands.append(f"link add {host.port} up master bridge0 mtu {mtu} {cable}")
        _batch("ip", Bed._SWITCH, *commands)
        bed._bring_up(offloads)
        _batch("ip", Bed._SWITCH, *(f"link show {host.port}" for host in bed.hosts))
        yield bed

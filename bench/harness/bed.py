"""The test bed: hosts in private network namespaces, on one cable or on a switch."""

import os
import re
import shlex
import sys
from contextlib import ExitStack, contextmanager

from .process import SCRATCH, Failure, Process, run

_ENTERED = "BENCH_ENTERED"
_CORES = sorted(os.sched_getaffinity(0))
#: Where senders and receivers run.
CLIENT_CORE, SERVER_CORE = _CORES[0], _CORES[min(1, len(_CORES) - 1)]

verbose = False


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
        # Those that have ended are let go, and their files with them.
        self._processes = [process for process in self._processes if process.is_running]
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


@contextmanager
def _dropping(share, namespace, hook, devices, least=1):
    """Drops this share of the frames at a hook of each device, and fails below `least` drops."""
    rule = f"numgen random mod 100000 < {round(share * 100000)} counter drop;"
    chains = (
        f"chain {device} {{ type filter hook {hook} device {device} priority 0; {rule} }};"
        for device in devices
    )
    nft = [*_inside(namespace), "nft"]
    run(*nft, "--file", "-", input=f"table netdev loss {{ {' '.join(chains)} }}\n")
    try:
        yield
        lost = sum(map(int, re.findall(r"counter packets (\d+)", run(*nft, "list", "ruleset"))))
        if share and lost < least:
            raise Failure(f"{namespace} was to lose frames, and lost {lost}")
    finally:
        run(*nft, "flush", "ruleset")


class Bed:
    """Hosts, reached by index. Make one with `pair` or `switch`."""

    _SWITCH = "switch"

    def __init__(self, count):
        self.hosts = [Host(number) for number in range(count)]

    def __getitem__(self, index):
        return self.hosts[index]

    def loss(self, share, hosts=None):
        """Has the switch drop this share of the frames for each host, each on its own."""
        ports = [host.port for host in hosts or self.hosts]
        return _dropping(share, self._SWITCH, "egress", ports)

    @contextmanager
    def loss_on_arrival(self, share, hosts):
        """Like `loss`, but in the hosts: frames that passed `limit_uplink` skip egress hooks."""
        with ExitStack() as stack:
            for host in hosts:
                stack.enter_context(_dropping(share, host.name, "ingress", ["eth0"], least=10))
            yield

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

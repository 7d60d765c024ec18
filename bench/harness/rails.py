"""Two hosts with several cables between them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .bed import Bed, _batch, _dropping, pair

HAS_MPTCP = Path("/proc/sys/net/mptcp").exists()


class Rails:
    """Cable K is `ethK` at both ends, in 198.18.K.0/24."""

    def __init__(self, hosts: Bed, count: int) -> None:
        self.hosts = hosts
        self.interfaces = [f"eth{cable}" for cable in range(count)]

    @contextmanager
    def unplugged(self) -> Iterator[None]:
        """Takes the first cable's far end down, so that its near end loses the carrier."""
        far = self.hosts[1].name
        _batch("ip", far, "link set eth0 down")
        try:
            yield
        finally:
            _batch("ip", far, "link set eth0 up", "link show eth0")

    @contextmanager
    def silenced(self) -> Iterator[None]:
        """Loses all that the first host sends on the first cable, and tells neither host."""
        # The rule's own share must stay below its modulus.
        with _dropping(0.99999, self.hosts[1].name, "ingress", ["eth0"]):
            yield


@contextmanager
def rails(mbps: Sequence[int], mtu: int = 1500) -> Iterator[Rails]:
    """One cable for each rate. MPTCP is told of them all."""
    with pair(mtu, offloads=True) as hosts:
        near, far = hosts.hosts
        made = Rails(hosts, len(mbps))
        for cable, name in enumerate(made.interfaces[1:], start=1):
            veth = f"type veth peer {name} mtu {mtu} netns {far.name}"
            _batch("ip", near.name, f"link add {name} mtu {mtu} {veth}")
            for number, host in enumerate((near, far), start=1):
                address = f"address add 198.18.{cable}.{number}/24 broadcast + dev {name}"
                _batch("ip", host.name, address, f"link set {name} up")
            if HAS_MPTCP:
                _batch("ip", far.name, f"mptcp endpoint add 198.18.{cable}.2 dev {name} signal")
        for host in (near, far):
            if HAS_MPTCP:
                _batch("ip", host.name, "mptcp limits set subflows 8 add_addr_accepted 8")
            for name, rate in zip(made.interfaces, mbps, strict=True):
                bucket = f"tbf rate {rate}mbit burst 64k limit 256k"
                _batch("tc", host.name, f"qdisc add dev {name} root {bucket}")
                # Asking has the kernel start using the link at once.
                _batch("ip", host.name, f"link show {name}")
        yield made

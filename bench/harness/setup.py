"""Installing the peers and building RCP."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from .process import Failure

REPOSITORY = Path(__file__).resolve().parents[2]
OUTPUT = REPOSITORY / "target" / "bench"

# Debian's packages, each with a program or a file that shows that it is installed.
TOOLS = {
    "iproute2": "tc",
    "nftables": "nft",
    "ethtool": "ethtool",
    "procps": "sysctl",
    "util-linux": "unshare",
    "gcc": "cc",
    "valgrind": "valgrind",
}
PEERS = {
    "sockperf": "sockperf",
    "iperf3": "iperf3",
    "ucx-utils": "ucx_perftest",
    "libzmq3-dev": "/usr/include/zmq.h",
    "uftp": "uftp",
    "openmpi-bin": "mpirun",
    "libopenmpi-dev": "/usr/share/doc/libopenmpi-dev",
    "rsync": "rsync",
    "udpcast": "udp-sender",
}


def install():
    apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get"]
    if os.geteuid() != 0:
        apt.insert(0, "sudo")
    for step in (["update"], ["install", "--yes", "--no-install-recommends", *TOOLS, *PEERS]):
        if subprocess.run(apt + step).returncode != 0:
            raise Failure(f"apt-get failed; the packages are {' '.join(TOOLS | PEERS)}")


def check(with_peers):
    needed = TOOLS | PEERS if with_peers else TOOLS
    missing = [
        package
        for package, sign in needed.items()
        if not (Path(sign).exists() if sign.startswith("/") else shutil.which(sign))
    ]
    if missing:
        raise Failure(f"{', '.join(missing)} not found: run `bench/run --install`")


def build(with_peers):
    """Builds RCP's commands and `bench-peer`, and returns their folder."""
    packages = "-p rcp-cli -p rcp-fi -p rcp-collectives" + (" -p bench-peer" if with_peers else "")
    command = f"cargo build --release {packages} --message-format=json-render-diagnostics"
    built = subprocess.run(command.split(), cwd=REPOSITORY, stdout=subprocess.PIPE, text=True)
    if built.returncode != 0:
        raise Failure("RCP does not build")
    programs = (json.loads(line).get("executable") for line in built.stdout.splitlines())
    return Path(next(filter(None, programs))).parent

"""Debian's Open MPI on the libfabric provider, beside the same on TCP and on UCX over TCP."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness.bed import CLIENT_CORE, SERVER_CORE, Bed, pair, switch
from harness.process import SCRATCH, run
from harness.report import Line, at_most, takes_at_most, times
from harness.rows import row
from harness.session import Session
from harness.setup import REPOSITORY
from rows.fanout import MIB

#: Stands in for ssh, to a host's IP address.
ENTER = """#!/bin/sh
host=h$((${1##*.} - 1)); shift
exec ip netns exec $host unshare --uts sh -c "hostname $host; $*"
"""
PIN = f'exec taskset -c $((OMPI_COMM_WORLD_RANK ? {SERVER_CORE} : {CLIENT_CORE})) "$@"'
TRANSPORTS = {
    "rcp": "pml=cm mtl=ofi osc=pt2pt",
    # Open MPI 4's one-sided calls reach a computing rank only through this layer.
    "rcp-rma": "pml=cm mtl=ofi osc=rdma btl=self,ofi btl_ofi_provider_include=rcp",
    "tcp": "pml=ob1 btl=self,tcp osc=pt2pt",
    "ucx": "pml=ucx osc=ucx btl=self pml_ucx_tls=any pml_ucx_devices=any",
}


def _prepare(session: Session) -> Path:
    """Compiles the program and librcp_mpi.so, and returns the former."""
    program = SCRATCH / "mpi-timings"
    if not program.exists():
        (SCRATCH / "enter").write_text(ENTER)
        (SCRATCH / "enter").chmod(0o755)
        (SCRATCH / "librcp_collectives.so").symlink_to(session.program("librcp_collectives.so"))
        run(REPOSITORY / "bindings/mpi/build", "mpicc", SCRATCH)
        run("mpicc", "-O2", "-o", program, REPOSITORY / "bench/harness/mpi-timings.c")
    return program


def _figure(
    session: Session, bed: Bed, transport: str, work: str, size: int, preload: bool = False
) -> float:
    """Two ranks have a core each, and more yield theirs while they wait."""
    program, is_pair = _prepare(session), len(bed.hosts) == 2
    settings = f"{TRANSPORTS[transport]} mpi_yield_when_idle={int(not is_pair)} rtc=^hwloc"
    settings += f" plm_rsh_agent={SCRATCH}/enter plm_rsh_no_tree_spawn=1"
    environment = {f"OMPI_MCA_{it}".split("=")[0]: it.split("=")[1] for it in settings.split()}
    environment |= {"RCP_KEY_FILE": session.key, "UCX_TLS": "tcp,self", "FI_PROVIDER": "rcp"}
    environment["FI_PROVIDER_PATH"] = session.program("librcp_fi.so").parent
    hosts = ",".join(host.ip for host in bed.hosts)
    command = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "-H", hosts]
    command += ["-x", f"LD_PRELOAD={SCRATCH}/librcp_mpi.so"] if preload else []
    command += ["sh", "-c", PIN, "sh"] if is_pair else []
    output = bed[0].run(*command, program, work, size, session.time, env=environment)
    return float(output.split()[-1])


def _race(session: Session, bed: Bed, work: str, size: int, *names: str) -> dict[str, float]:
    on = {name: partial(_figure, session, bed, name, work, size) for name in names}
    return dict(session.medians(**on))


@row
def mpi_pair(session: Session) -> Iterator[Line]:
    """Two ranks on one cable, with a key: round trip, rate, bulk, and a get."""
    with pair(offloads=True) as bed:
        for title, unit, work, size, target in (
            ("64 B round trip", "us", "round-trip", 64, 2),
            ("64 B messages", "M/s", "rate", 64, 10),
            ("1 MiB messages", "Gb/s", "bulk", MIB, 1.3),
        ):
            got = _race(session, bed, work, size, "rcp", "tcp", "ucx")
            yield Line(title, unit, got["rcp"], ("on TCP", got["tcp"]), times(target))
            yield Line(title, unit, got["rcp"], ("on UCX", got["ucx"]))
        got = _race(session, bed, "get", 8, "rcp-rma", "tcp")
    get = ("8 B get from a rank that computes", "us", got["rcp-rma"])
    yield Line(*get, target=at_most(100))
    yield Line(*get, ("on TCP", got["tcp"]))


@row
def mpi_sizes(session: Session) -> Iterator[Line]:
    """Round trips between two ranks, at sizes that are not round."""
    with pair(offloads=True) as bed:
        for size in (1, 1473, 9001, 40_001, 70_001, 300_001, 5_000_001):
            got = _race(session, bed, "round-trip", size, "rcp", "tcp")
            yield Line(f"{size:,} B round trip", "us", got["rcp"], ("on TCP", got["tcp"]), times(1))


@row
def mpi_collectives(session: Session) -> Iterator[Line]:
    """16 MiB among 8 ranks, with every link at 200 Mb/s, by librcp_mpi.so."""
    size, one_copy = 16 * MIB, 16 * MIB * 8 / 200e6 * 1514 / 1448
    with switch(8, offloads=True) as bed:
        for host in bed.hosts:
            bed.limit_uplink(host, "200mbit")
            bed.limit_downlink(host, "200mbit")
        for work, floor in (("broadcast", one_copy), ("all-reduce", 2 * 7 / 8 * one_copy)):
            got = session.medians(
                rcp=partial(_figure, session, bed, "rcp", work, size, preload=True),
                tcp=partial(_figure, session, bed, "tcp", work, size),
            )
            line = (f"{work} of 16 MiB among 8", "s", got["rcp"])
            yield Line(*line, ("the links' limit, computed", floor), takes_at_most(1.25))
            yield Line(*line, ("on TCP", got["tcp"]))

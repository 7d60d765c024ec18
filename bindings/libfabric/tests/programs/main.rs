//! MPI programs on four hosts of the lab, under Debian's Open MPI.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rcp_sys::Key;
use rcp_sys::lab::{self, Direction, Ip, Lab};
use tempfile::TempDir;

const HOSTS: usize = 4;
const SOURCES: &str = env!("CARGO_MANIFEST_DIR");

struct Cluster {
    lab: Lab,
    scratch: TempDir,
    /// The processes through which the stand-in for ssh enters the hosts.
    _anchors: Vec<Child>,
}

/// Cargo puts the libraries beside the tests.
fn libraries() -> PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().to_owned()
}

#[track_caller]
fn output_of(command: &mut Command) -> String {
    let ended = command.output().unwrap();
    let text =
        [ended.stdout, ended.stderr].map(|it| String::from_utf8_lossy(&it).into_owned()).concat();
    assert!(ended.status.success(), "{command:?}: {text}");
    text
}

/// From a table of /proc/net, where a line of names is followed by one of values.
fn counter(table: &str, protocol: &str, name: &str) -> u64 {
    let lines = Vec::from_iter(table.lines().filter(|line| line.starts_with(protocol)));
    lines[0].split(' ').zip(lines[1].split(' ')).find(|it| it.0 == name).unwrap().1.parse().unwrap()
}

impl Cluster {
    fn new(loss: f64) -> Self {
        let (lab, scratch) =
            (Lab::switch(HOSTS).ip(Ip::V4).build().unwrap(), TempDir::new().unwrap());
        Key::generate().write_new(scratch.path().join("key")).unwrap();
        let anchor = |host: &lab::Host| {
            host.set_loss(Direction::ToHost, loss).unwrap();
            let anchor = host.command("cat").stdin(Stdio::piped()).spawn().unwrap();
            fs::write(scratch.path().join(host.ipv4().to_string()), anchor.id().to_string())
                .unwrap();
            anchor
        };
        let _anchors = lab.hosts().iter().map(anchor).collect();
        let rsh = scratch.path().join("rsh");
        let script = r#"pid=$(cat "${0%/*}/$1"); shift; exec nsenter --target "$pid" --net --uts sh -c "$*""#;
        fs::write(&rsh, format!("#!/bin/sh\n{script}")).unwrap();
        fs::set_permissions(rsh, fs::Permissions::from_mode(0o755)).unwrap();
        Self { lab, scratch, _anchors }
    }

    fn command(&self, host: usize, words: &str) -> Command {
        let mut command = self.lab[host].command("timeout");
        command.arg("120").args(words.split_whitespace()).current_dir(&self.scratch);
        command.env("FI_PROVIDER_PATH", libraries()).env("FI_PROVIDER", "rcp");
        command
            .env("RCP_KEY_FILE", self.scratch.path().join("key"))
            .env("TMPDIR", self.scratch.path());
        command
    }

    /// The ranks take the hosts in turn.
    fn mpirun(&self, ranks: usize, words: &str) -> Command {
        let hosts =
            Vec::from_iter(self.lab.hosts().iter().map(|host| format!("{}:2", host.ipv4())))
                .join(",");
        let rsh = self.scratch.path().join("rsh");
        let launch = format!(
            "mpirun --allow-run-as-root --bind-to none --map-by node -n {ranks} -H {hosts} --mca plm_rsh_agent {} \
             --mca plm_rsh_no_tree_spawn 1 --mca mpi_yield_when_idle 1 --mca rtc ^hwloc",
            rsh.display()
        );
        self.command(0, &format!("{launch} --mca pml cm --mca mtl ofi --mca osc pt2pt {words}"))
    }

    fn compile_semantics(&self) {
        let source = Path::new(SOURCES).join("tests/programs/semantics.c");
        output_of(self.command(0, "mpicc -O1 -o semantics").arg(source));
    }

    /// TCP may only have launched the job.
    #[track_caller]
    fn assert_rcp_has_carried(&self, bytes: u64) {
        let counters = output_of(&mut self.command(1, "cat /proc/net/snmp"));
        let (by_tcp, all) = (
            counter(&counters, "Tcp:", "OutSegs") * 1500,
            self.lab[1].traffic().unwrap().bytes_sent,
        );
        assert!(all > bytes && by_tcp < all / 10, "up to {by_tcp} of {all} bytes went by TCP");
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_keeps_its_promises_with_ranks_that_share_hosts_and_under_loss() {
    lab::test(|| {
        let cluster = Cluster::new(0.01);
        cluster.compile_semantics();
        assert!(output_of(&mut cluster.mpirun(6, "./semantics")).lines().any(|line| line == "ok"));
        cluster.assert_rcp_has_carried(4 << 20);
    });
}

#[test]
#[ignore = "needs Open MPI"]
fn so_it_does_with_the_collectives_of_rcp() {
    lab::test(|| {
        let cluster = Cluster::new(0.01);
        let (scratch, own) = (cluster.scratch.path(), "librcp_collectives.so");
        fs::copy(libraries().join(own), scratch.join(own)).unwrap();
        output_of(Command::new(Path::new(SOURCES).join("../mpi/build")).arg("mpicc").arg(scratch));
        cluster.compile_semantics();
        let preload = format!("-x LD_PRELOAD={}/librcp_mpi.so ./semantics", scratch.display());
        assert!(output_of(&mut cluster.mpirun(5, &preload)).lines().any(|line| line == "ok"));
        // Only a long broadcast of RCP's multicasts so much.
        let counters = output_of(&mut cluster.command(0, "cat /proc/net/netstat"));
        assert!(counter(&counters, "IpExt:", "OutMcastOctets") > 1 << 20, "{counters}");
    });
}

#[test]
#[ignore = "needs netpipe-openmpi"]
fn netpipe_finds_every_byte_intact() {
    lab::test(|| {
        let cluster = Cluster::new(0.01);
        let output = output_of(&mut cluster.mpirun(2, "NPopenmpi -i -n 20 -u 2000000"));
        assert!(
            output.matches("Integrity check passed").count() > 30
                && !output.contains("Integrity check failed"),
            "{output}"
        );
        cluster.assert_rcp_has_carried(20 << 20);
    });
}

#[test]
#[ignore = "needs libfabric-bin"]
fn fi_pingpong_runs_with_tags_and_without() {
    lab::test(|| {
        let cluster = Cluster::new(0.0);
        for (mode, port) in [("msg", 9001), ("tagged", 9002)] {
            let common = format!("fi_pingpong -p rcp -e rdm -c -I 3 -m {mode}");
            let mut server = cluster.command(1, &format!("{common} -B {port}")).spawn().unwrap();
            while !output_of(&mut cluster.command(1, "ss -ltn")).contains(&port.to_string()) {
                assert!(server.try_wait().unwrap().is_none());
            }
            output_of(
                &mut cluster.command(0, &format!("{common} -P {port} {}", cluster.lab[1].ipv4())),
            );
            assert!(server.wait().unwrap().success());
        }
        cluster.assert_rcp_has_carried(1 << 20);
    });
}

#[test]
#[ignore = "needs Open MPI"]
fn without_a_key_the_user_is_told_how_to_make_one() {
    lab::test(|| {
        let cluster = Cluster::new(0.0);
        cluster.compile_semantics();
        let mut command = cluster.mpirun(3, "./semantics");
        let ended = command
            .env_remove("RCP_KEY_FILE")
            .env_remove("XDG_CONFIG_HOME")
            .env("HOME", cluster.scratch.path())
            .output()
            .unwrap();
        assert!(
            !ended.status.success()
                && String::from_utf8_lossy(&ended.stderr).contains("rcp-ctl keygen"),
            "{ended:?}"
        );
    });
}

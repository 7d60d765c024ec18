//! Links that point outside what is sent.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::rack::{self, Rack, all_end_with};

fn link(rack: &Rack, path: &str, target: impl AsRef<Path>) {
    fs::create_dir_all(rack.path(path).parent().unwrap()).unwrap();
    symlink(target, rack.path(path)).unwrap();
}

fn plant_virtualenv(rack: &Rack, top: &str) {
    rack.write("pyenv/bin/python3.12", "an interpreter outside the system's folders");
    rack.write(&format!("{top}/pyvenv.cfg"), "home = pyenv/bin");
    link(rack, &format!("{top}/bin/python3"), rack.path("pyenv/bin/python3.12"));
    link(rack, &format!("{top}/bin/python"), "python3");
}

#[test]
fn a_virtualenv_and_links_to_system_paths_arrive_as_links_and_that_is_said() {
    rack::test(1, |rack| {
        plant_virtualenv(rack, "env");
        link(rack, "env/bin/sh", "/bin/sh");
        link(rack, "env/log", "/dev/null");
        rack.cast("env", "").said("arrive as links").said("env/bin/sh -> /bin/sh and 3 more");
    });
}

#[test]
fn a_root_file_system_arrives_with_its_links_even_where_links_are_followed() {
    rack::test(1, |rack| {
        rack.write("root/usr/bin/mawk", "program");
        rack.write("root/tmp/inside", "");
        for (path, target) in [
            ("bin", "usr/bin"),
            ("usr/bin/awk", "/etc/alternatives/awk"),
            ("etc/alternatives/awk", "/usr/bin/mawk"),
            ("etc/mtab", "../proc/self/mounts"),
            ("etc/vendor", "/opt/not installed"),
            ("dev/fd", "/proc/self/fd"),
            ("var/run", "/run"),
            ("var/tmp", "/tmp"),
        ] {
            link(rack, &format!("root/{path}"), target);
        }
        rack.cast("root", "");
        rack.cast("root", "--follow-links");
    });
}

#[test]
fn a_snapshot_is_refused_wherever_its_blobs_are_and_the_remedy_spares_a_virtualenv() {
    rack::test(1, |rack| {
        rack.write("blobs/5f1e", "weights");
        plant_virtualenv(rack, "job/env");
        // Not even what looks like a root file system lets a link to data through.
        ["job/etc/conf", "job/usr/tool"].iter().for_each(|path| rack.write(path, ""));
        for target in [rack.path("blobs/5f1e"), "../../blobs/5f1e".into()] {
            link(rack, "job/model/weights", target);
            rack.send("--to h1 job").ends_with(1).said("job/model/weights -> ").said("dangling");
            all_end_with([rack.recv(1, ""), rack.send("--to h1 --follow-links job")], 0);
            assert!(!rack.path("h1/job/model/weights").is_symlink());
            assert_eq!(rack.read("h1/job/model/weights"), b"weights");
            assert!(rack.path("h1/job/env/bin/python3").is_symlink());
            fs::remove_file(rack.path("job/model/weights")).unwrap();
        }
    });
}

//! Why this process lacks a capability, and what would grant it. See capabilities(7).

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use nix::sys::statvfs::{FsFlags, statvfs};

use super::shell::shell_word;
use crate::namespace;
use crate::os::capabilities::{can_store_capabilities, is_owned_outside};

const EXECUTABLE: &str = "/proc/self/exe";
/// Where a copy of the program might go, the best first.
const LOCAL_FOLDERS: [&str; 3] = ["/usr/local/bin", "/opt", "/var/lib"];
/// Programs that run any code that they are given, without their version numbers.
const INTERPRETERS: [&str; 12] = [
    "python", "pypy", "java", "julia", "node", "perl", "ruby", "lua", "luajit", "R", "dotnet",
    "ld-linux",
];
/// The capabilities that links need, with their numbers.
const CAPABILITIES: [(&str, u32); 3] =
    [("cap_net_admin", 12), ("cap_net_raw", 13), ("cap_bpf", 39)];

/// All that bears on a thread's capabilities.
#[derive(Debug)]
pub(super) struct Situation {
    program: PathBuf,
    /// Why `setcap` is of no use where the program is.
    mount_fault: Option<&'static str>,
    /// A folder in which it would be.
    local_folder: Option<&'static str>,
    effective: u64,
    bounding: u64,
    no_new_privs: bool,
    is_network_foreign: bool,
}

impl Situation {
    /// What cannot be found out is taken to be as usual.
    pub(super) fn of_this_thread() -> Self {
        let status = fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
        let field = |name| {
            let value = status.lines().find_map(|line| line.strip_prefix(name))?;
            u64::from_str_radix(value.trim(), 16).ok()
        };
        let suits = |folder: &&str| Path::new(folder).is_dir() && mount_fault(folder).is_none();
        Self {
            program: std::env::current_exe().unwrap_or_else(|_| "PROGRAM".into()),
            mount_fault: mount_fault(EXECUTABLE),
            local_folder: LOCAL_FOLDERS.into_iter().find(suits),
            effective: field("CapEff:").unwrap_or(0),
            bounding: field("CapBnd:").unwrap_or(u64::MAX),
            no_new_privs: field("NoNewPrivs:") == Some(1),
            is_network_foreign: File::open(namespace::OF_THIS_THREAD)
                .is_ok_and(|network| is_owned_outside(&network)),
        }
    }

    /// What follows "needs CAP_...": the causes, a semicolon and the remedy. `wanted` is a list
    /// as `setcap` spells it.
    pub(super) fn explain(&self, wanted: &str) -> String {
        let listed =
            CAPABILITIES.iter().filter(|(name, _)| wanted.split(',').any(|it| it == *name));
        let bits = listed.fold(0, |bits, (_, number)| bits | 1 << number);
        if self.is_network_foreign {
            return ", and none counts in this user namespace, which does not own the network; \
                    run the program outside it, or in a container that root has started"
                .into();
        }
        if self.effective & bits == bits {
            return ", which this process has, so a security policy refuses it; \
                    allow it in SELinux, AppArmor or seccomp"
                .into();
        }
        let (cause, mut remedy) = self.grant(wanted);
        let mut causes = Vec::from_iter(cause);
        if self.bounding & bits != bits {
            causes.insert(0, "the bounding set of this process rules that out".into());
            remedy = format!(
                "start its container with {}, or its systemd unit with CapabilityBoundingSet={}, \
                 and then {remedy}",
                spell(wanted, " ", |name| format!("--cap-add {}", name.to_uppercase())),
                for_systemd(wanted),
            );
        }
        let causes: String = causes.iter().map(|cause| format!(", and {cause}")).collect();
        format!("{causes}; {remedy}")
    }

    /// What keeps a plain `setcap` from working, if anything does, and what works.
    fn grant(&self, wanted: &str) -> (Option<String>, String) {
        let quote = |path: &Path| shell_word(&path.to_string_lossy());
        let (program, name) = (quote(&self.program), self.program.file_name().unwrap_or_default());
        let setcap = |path: &str| format!("sudo setcap {wanted}+ep {path}");
        if self.no_new_privs {
            // That flag disables `sudo` too.
            let remedy = format!(
                "have what starts it pass on an ambient capability, as AmbientCapabilities={} does \
                 in a systemd unit, or start it without that flag",
                for_systemd(wanted)
            );
            return (
                Some("no_new_privs makes this process ignore file capabilities".into()),
                remedy,
            );
        }
        if is_interpreter(&name.to_string_lossy()) {
            let cause = format!(
                "{program} is an interpreter, whose file capabilities all scripts would get"
            );
            return (Some(cause), ambient_remedy(wanted));
        }
        let Some(fault) = self.mount_fault else {
            return (None, format!("run `{}`", setcap(&program)));
        };
        let remedy = match self.local_folder.map(|folder| quote(&Path::new(folder).join(name))) {
            // The user reads the program, because NFS often keeps root out.
            Some(copy) => format!(
                "run `cat {program} | sudo install /dev/stdin {copy} && {}` and start that copy",
                setcap(&copy)
            ),
            None => ambient_remedy(wanted),
        };
        (Some(format!("{program} is on {fault}")), remedy)
    }
}

fn mount_fault(path: &str) -> Option<&'static str> {
    let flags = statvfs(path).ok()?.flags();
    if !can_store_capabilities(Path::new(path)) {
        Some("a file system that cannot store capabilities, such as NFS")
    } else if flags.intersects(FsFlags::ST_NOSUID | FsFlags::ST_NOEXEC) {
        Some("a nosuid mount, where file capabilities are ignored")
    } else if flags.contains(FsFlags::ST_RDONLY) {
        Some("a read-only mount")
    } else {
        None
    }
}

fn is_interpreter(name: &str) -> bool {
    let is_version = |rest: &str| {
        rest.is_empty()
            || rest.starts_with(|c: char| c.is_ascii_digit()) && rest.contains('.')
            || rest.contains(".so")
            || matches!(rest, "2" | "3")
    };
    INTERPRETERS.iter().any(|it| name.strip_prefix(it).is_some_and(is_version))
}

/// An ambient capability belongs to one process and its children, and needs nothing of any file.
fn ambient_remedy(wanted: &str) -> String {
    let list = spell(wanted, ",", |name| format!("+{name}"));
    format!(
        "put `sudo -E setpriv --reuid $(id -u) --regid $(id -g) --init-groups \
         --inh-caps {list} --ambient-caps {list}` before its command"
    )
}

fn for_systemd(wanted: &str) -> String {
    wanted.replace(',', " ").to_uppercase()
}

/// Writes each capability of a list, given its name without `cap_`.
fn spell(wanted: &str, separator: &str, write: impl Fn(&str) -> String) -> String {
    let names = wanted.split(',').map(|name| write(name.trim_start_matches("cap_")));
    names.collect::<Vec<_>>().join(separator)
}

#[cfg(test)]
mod tests {
    use super::*;

    const XDP: &str = "cap_net_raw,cap_net_admin,cap_bpf";

    fn usual() -> Situation {
        Situation {
            program: "/home/o'hara/rcp-cat".into(),
            mount_fault: None,
            local_folder: Some("/opt"),
            effective: 0,
            bounding: u64::MAX,
            no_new_privs: false,
            is_network_foreign: false,
        }
    }

    #[test]
    fn the_usual_remedy_is_setcap_for_this_program() {
        let expected = r"; run `sudo setcap cap_net_raw+ep '/home/o'\''hara/rcp-cat'`";
        assert_eq!(usual().explain("cap_net_raw"), expected);
    }

    #[test]
    fn every_obstacle_is_named_before_the_remedy() {
        let situation = Situation { bounding: 1 << 13, mount_fault: Some("NFS"), ..usual() };
        let text = situation.explain(XDP);
        let (causes, remedy) = text.split_once("; ").unwrap();
        assert!(causes.contains("bounding set") && causes.contains("NFS"), "{text}");
        assert!(remedy.contains("--cap-add BPF") && remedy.contains("+ep /opt/rcp-cat"), "{text}");
        assert!(!situation.explain("cap_net_raw").contains("bounding set"));
    }

    #[test]
    fn with_no_place_for_a_copy_the_capability_is_to_be_ambient() {
        let text =
            Situation { mount_fault: Some("NFS"), local_folder: None, ..usual() }.explain(XDP);
        assert!(text.contains("--ambient-caps +net_raw,+net_admin,+bpf"), "{text}");
    }

    #[test]
    fn a_process_that_has_the_capability_is_not_told_to_get_it() {
        let situation = Situation { effective: 1 << 13, ..usual() };
        assert!(situation.explain("cap_net_raw").contains("security policy"));
        assert!(situation.explain(XDP).contains("setcap"));
    }

    #[test]
    fn interpreters_are_known_in_every_version() {
        for name in ["python", "python3", "python3.13t", "perl5.36.0", "ld-linux-x86-64.so.2"] {
            assert!(is_interpreter(name), "{name}");
        }
        for name in ["rcp-cat", "node-agent", "node17", "Ring", "javelin"] {
            assert!(!is_interpreter(name), "{name}");
        }
    }
}

//! A sender `h0` and receivers `h1`, `h2`... on a switch, with a key and folders in memory.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rcp_sys::Key;
use rcp_sys::lab::{self, Builder, Host, Keep, Lab};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use crate::files::{noise, snapshot};

pub const RCP_CAST: &str = env!("CARGO_BIN_EXE_rcp-cast");
pub const MIB: usize = 1 << 20;
/// Long enough for a loaded machine. Only a failing test waits so long.
const TIMEOUT: Duration = Duration::from_secs(90);

pub struct Rack {
    lab: Lab,
    scratch: TempDir,
}

/// Runs a test on a rack with this many receivers.
pub fn test(receivers: usize, body: impl FnOnce(&Rack)) {
    test_on(Lab::switch(receivers + 1), body);
}

pub fn test_on(network: Builder, body: impl FnOnce(&Rack)) {
    lab::test(|| {
        let rack = Rack { lab: network.build().unwrap(), scratch: tempfile::tempdir().unwrap() };
        mount_memory(rack.scratch.path(), "size=2g");
        Key::generate().write_new(rack.path("key")).unwrap();
        body(&rack);
    });
}

pub fn mount_memory(folder: &Path, options: &str) {
    fs::create_dir_all(folder).unwrap();
    mount(Some("scratch"), folder, Some("tmpfs"), MsFlags::empty(), Some(options)).unwrap();
}

impl Rack {
    pub fn host(&self, number: usize) -> &Host {
        &self.lab[number]
    }

    /// Commands run in the scratch folder, so their paths are relative to it too.
    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.scratch.path().join(relative)
    }

    /// Writes a file, and the folders above it.
    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(relative).parent().unwrap()).unwrap();
        fs::write(self.path(relative), content).unwrap();
    }

    /// Writes a file of bytes that do not repeat.
    pub fn write_noise(&self, relative: &str, len: usize) {
        self.write(relative, noise(relative, len));
    }

    pub fn read(&self, relative: &str) -> Vec<u8> {
        fs::read(self.path(relative)).unwrap()
    }

    pub fn command(&self, host: usize, words: &str) -> Command {
        self.complete(self.host(host).command(RCP_CAST), words)
    }

    fn complete(&self, mut command: Command, words: &str) -> Command {
        command.args(shlex::split(words).unwrap()).env("RCP_KEY_FILE", self.path("key"));
        command.current_dir(self.scratch.path());
        command
    }

    pub fn start(&self, host: usize, words: &str) -> Running {
        Running::start(self.command(host, words))
    }

    /// The same without the capabilities of root, so that modes apply.
    pub fn start_unprivileged(&self, host: usize, keep: Keep, words: &str) -> Running {
        // The command inherits the host from this thread, which could not enter one any more.
        self.host(host).run(|| {
            lab::drop_privileges(keep).unwrap();
            Running::start(self.complete(Command::new(RCP_CAST), words))
        })
    }

    /// Starts a receiver into the folder that has its host's name.
    pub fn recv(&self, host: usize, flags: &str) -> Running {
        self.start(host, &format!("recv {flags} h{host}"))
    }

    /// Starts a receiver on each of these hosts.
    pub fn receivers(&self, hosts: impl IntoIterator<Item = usize>, flags: &str) -> Vec<Running> {
        hosts.into_iter().map(|host| self.recv(host, flags)).collect()
    }

    pub fn send(&self, words: &str) -> Running {
        self.start(0, &format!("send --json {words}"))
    }

    /// Sends `name` to every receiver, and checks that all is well.
    pub fn cast(&self, name: &str, flags: &str) -> Ended {
        let last = self.lab.hosts().len() - 1;
        let receivers = self.receivers(1..=last, "");
        let sent = self.send(&format!("--to h[1-{last}] {flags} {name}")).ends_with(0);
        all_end_with(receivers, 0);
        (1..=last).for_each(|host| self.assert_has(host, name));
        sent
    }

    /// Asserts that the host's folder has an exact copy of `name`, and nothing unfinished.
    #[track_caller]
    pub fn assert_has(&self, host: usize, name: &str) {
        let copy = self.path(format!("h{host}")).join(self.path(name).file_name().unwrap());
        assert_eq!(snapshot(&copy), snapshot(&self.path(name)), "on h{host}");
        assert_eq!(self.unfinished(host), Vec::<PathBuf>::new());
    }

    /// The resume state and the staged files at the top of the host's folder.
    pub fn unfinished(&self, host: usize) -> Vec<PathBuf> {
        let children = fs::read_dir(self.path(format!("h{host}"))).into_iter().flatten().flatten();
        let staged =
            children.filter(|child| child.file_name().to_string_lossy().starts_with(".rcp-cast-"));
        staged.map(|child| child.path()).collect()
    }

    /// Waits until the host has begun this file of a new folder, and returns the staged folder.
    pub fn await_staged_file(&self, host: usize, name: &str) -> PathBuf {
        let find = || self.unfinished(host).into_iter().find(|it| it.join(name).exists());
        eventually("the transfer gets under way", || find().is_some());
        find().unwrap()
    }

    /// Waits until the host has written so far into a single file.
    pub fn await_staged(&self, host: usize, bytes: usize) {
        let is_long = |path: &PathBuf| fs::metadata(path).is_ok_and(|it| it.len() >= bytes as u64);
        eventually("the transfer gets under way", || self.unfinished(host).iter().any(is_long));
    }

    /// What the kernel has counted on the sender's interface.
    pub fn bytes_on_the_wire(&self) -> usize {
        self.host(0).traffic().unwrap().bytes_sent as usize
    }
}

impl Drop for Rack {
    fn drop(&mut self) {
        umount2(self.scratch.path(), MntFlags::MNT_DETACH).unwrap();
    }
}

#[track_caller]
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !is_so() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn all_end_with(commands: impl IntoIterator<Item = Running>, code: i32) -> Vec<Ended> {
    commands.into_iter().map(|command| command.ends_with(code)).collect()
}

/// A command, which is killed when this is dropped. Its standard input and output are pipes.
pub struct Running {
    child: Child,
    errors: NamedTempFile,
}

impl Running {
    pub fn start(mut command: Command) -> Self {
        let errors = NamedTempFile::new().unwrap();
        let log = File::options().append(true).open(&errors).unwrap();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log);
        Self { child: command.spawn().unwrap(), errors }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn input(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    pub fn output(&mut self) -> ChildStdout {
        self.child.stdout.take().unwrap()
    }

    pub fn errors(&self) -> String {
        fs::read_to_string(&self.errors).unwrap()
    }

    pub fn await_saying(&self, text: &str) {
        eventually(&format!("it said '{text}'"), || self.errors().contains(text));
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id() as i32), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for it, and asserts its exit code. Long output must have been taken before.
    #[track_caller]
    pub fn ends_with(mut self, code: i32) -> Ended {
        eventually("the command ended", || !self.is_running());
        let output =
            self.child.stdout.take().map(|output| std::io::read_to_string(output).unwrap());
        let ended = Ended { output: output.unwrap_or_default(), errors: self.errors() };
        assert_eq!(self.child.wait().unwrap().code(), Some(code), "{ended:?}");
        ended
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
        if thread::panicking() {
            println!("process {} said: {}", self.id(), self.errors());
        }
    }
}

#[derive(Debug)]
pub struct Ended {
    pub output: String,
    pub errors: String,
}

impl Ended {
    #[track_caller]
    pub fn said(self, text: &str) -> Self {
        assert!(self.errors.contains(text), "no '{text}' in {self:?}");
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.output).unwrap()
    }

    pub fn number(&self, field: &str) -> usize {
        self.json()[field].as_u64().unwrap() as usize
    }

    /// Asserts that the first node's remarks have this text.
    #[track_caller]
    pub fn remarks(self, text: &str) -> Self {
        let remarks = self.json()["receivers"][0]["remarks"].to_string();
        assert!(remarks.contains(text), "no '{text}' in {self:?}");
        self
    }

    /// The nodes that have the data.
    pub fn served(&self) -> Vec<String> {
        let nodes = self.json()["receivers"].as_array().unwrap().clone();
        let served = nodes.iter().filter(|node| node["ok"] == true);
        served.map(|node| node["name"].as_str().unwrap().to_owned()).collect()
    }

    /// Asserts that the report gives this reason for this node.
    #[track_caller]
    pub fn blames(self, name: &str, reason: &str) -> Self {
        let nodes = self.json()["receivers"].as_array().unwrap().clone();
        let node = nodes.iter().find(|node| node["name"] == name && node["ok"] == false);
        let error = node.and_then(|node| node["error"].as_str()).unwrap_or_default();
        assert!(error.contains(reason), "no '{reason}' for {name} in {self:?}");
        self
    }
}

//! The demo's race between `rcp-cast` and one TCP connection for each receiver.

use std::fs::{self, File};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::Instant;
use std::{env, io, iter, thread};

use anyhow::{Result, ensure};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use rcp_sys::lab::{self, Host};
use tempfile::TempDir;

use crate::settings::Settings;

pub(super) const DESCRIPTION: &str = "a 32 MiB file to each, by rcp-cast";
const FILE_BYTES: usize = 32 << 20;
const FILE: &str = "image";

/// A file in memory, which the first host copies to the others. It lives only inside a lab.
pub(super) struct FileCopy<'a> {
    sender: &'a Host,
    receivers: &'a [Host],
    folder: TempDir,
    content: Vec<u8>,
}

impl<'a> FileCopy<'a> {
    pub(super) fn new(hosts: &'a [Host]) -> Result<Self> {
        let (folder, mut content) = (tempfile::tempdir()?, vec![0; FILE_BYTES]);
        mount(Some("demo"), folder.path(), Some("tmpfs"), MsFlags::empty(), None::<&str>)?;
        fastrand::fill(&mut content);
        let copy = Self { sender: &hosts[0], receivers: &hosts[1..], folder, content };
        fs::write(copy.source(), &copy.content)?;
        Ok(copy)
    }

    /// The seconds from starting `send` until it and all the receivers have ended.
    pub(super) fn by_cast(&self, settings: &Settings) -> Result<f64> {
        let program = env::current_exe()?;
        let start = |host: &Host, action: &[&str], path: PathBuf| {
            // Whatever is left unsaid would come from the user's environment.
            let settings = Settings {
                interface: Some(lab::INTERFACE.into()),
                link: Some(settings.link.unwrap_or_default()),
                hosts: Some("/dev/null".into()),
                name: Some(host.name().into()),
                ..settings.clone()
            };
            let mut command = host.command(&program);
            command.arg("cast").args(action).args(settings.to_args()).arg(path);
            command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()
        };
        let receive = |host| start(host, &["recv", "--max-wait=30s"], self.dir(host));
        let receivers = self.receivers.iter().map(receive).collect::<Result<Vec<_>, _>>()?;
        let names: Vec<_> = self.receivers.iter().map(Host::name).collect();
        self.time(|| {
            let sender = start(self.sender, &["send", "--to", &names.join(",")], self.source())?;
            iter::once(sender).chain(receivers).try_for_each(await_success)
        })
    }

    /// The seconds that it takes to copy the file to all at once.
    pub(super) fn by_tcp(&self) -> Result<f64> {
        let copy_to = |host: &Host| {
            let listener = host.run(|| TcpListener::bind((host.ipv4(), 0)))?;
            let address = listener.local_addr()?;
            let mut out = self.sender.run(|| TcpStream::connect(address))?;
            let (mut into, _) = listener.accept()?;
            let (mut source, mut copy) =
                (File::open(self.source())?, File::create(self.dir(host).join(FILE))?);
            thread::spawn(move || {
                io::copy(&mut source, &mut out).and_then(|_| out.shutdown(Shutdown::Write))
            });
            io::Result::Ok(thread::spawn(move || io::copy(&mut into, &mut copy)))
        };
        self.receivers.iter().try_for_each(|host| fs::create_dir_all(self.dir(host)))?;
        self.time(|| {
            for copy in self.receivers.iter().map(copy_to).collect::<io::Result<Vec<_>>>()? {
                copy.join().expect("copying does not panic")?;
            }
            Ok(())
        })
    }

    /// Times `copy`, then checks and removes the copies.
    fn time(&self, copy: impl FnOnce() -> Result<()>) -> Result<f64> {
        let start = Instant::now();
        copy()?;
        let seconds = start.elapsed().as_secs_f64();
        for host in self.receivers {
            let copy = self.dir(host).join(FILE);
            ensure!(fs::read(&copy)? == self.content, "the copy on {} differs", host.name());
            fs::remove_file(copy)?;
        }
        Ok(seconds)
    }

    fn source(&self) -> PathBuf {
        self.folder.path().join(FILE)
    }

    fn dir(&self, host: &Host) -> PathBuf {
        self.folder.path().join(host.name())
    }
}

impl Drop for FileCopy<'_> {
    fn drop(&mut self) {
        // If this fails, the mount goes with the lab, and leaves an empty folder.
        let _ = umount2(self.folder.path(), MntFlags::MNT_DETACH);
    }
}

fn await_success(command: Child) -> Result<()> {
    let output = command.wait_with_output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "rcp-cast failed: {}", log.lines().last().unwrap_or_default());
    Ok(())
}

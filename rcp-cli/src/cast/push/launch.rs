//! Starting the receiver on one node: the login, this program if need be, and the key.

use std::ffi::OsString;
use std::io::{self, BufRead, Read, Write};
use std::iter;
use std::process::Command;
use std::thread;
use std::time::Duration;

use tracing::info;
use zeroize::Zeroizing;

use super::bootstrap::{Bootstrap, MARKER};
use super::logins::{Login, Logins, is_dropped, lasting_cause};
use super::shells::{Pipes, Shells};
use crate::cast::send::Gathering;
use crate::output::printable;

const MAX_LOGIN_TRIES: u32 = 7;
/// It doubles with each further try.
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(100);
const MAX_LINE_BYTES: u64 = 1000;
/// A login's last so many lines are searched for the cause of its failure.
const KEPT_LINES: usize = 16;
const UPLOAD_STEP_BYTES: usize = 64 << 10;

/// What all nodes have in common.
pub struct Launcher {
    pub rsh: Vec<String>,
    /// There is none with `--remote-command`.
    pub bootstrap: Option<Bootstrap>,
    /// What a receiver reads first: the key and the invitation.
    pub secrets: Zeroizing<String>,
    pub gathering: Gathering,
    pub logins: Logins,
    pub shells: Shells,
}

pub struct Node {
    pub slot: usize,
    pub name: String,
    pub login: String,
    pub script: OsString,
}

enum Ended {
    Dropped(String),
    Otherwise(String),
}

impl Launcher {
    /// Runs the node's remote shell to its end, and tells the sender why it has ended.
    pub fn run(&self, node: &Node) {
        let mut tries = 0;
        let cause = loop {
            tries += 1;
            match self.try_once(node) {
                Ended::Dropped(_) if tries < MAX_LOGIN_TRIES => {}
                Ended::Dropped(cause) => break format!("{cause}, {tries} times"),
                Ended::Otherwise(cause) => break cause,
            }
            thread::sleep((FIRST_RETRY_PAUSE * (1 << tries)).mul_f64(fastrand::f64()));
        };
        self.gathering.give_up_on(node.slot, format!("the receiver did not start: {cause}"));
    }

    fn try_once(&self, node: &Node) -> Ended {
        let login = self.logins.begin();
        self.gathering.wait_anew();
        let mut command = Command::new(&self.rsh[0]);
        command.args(&self.rsh[1..]).arg(&node.login).arg(&node.script);
        match self.shells.start(command) {
            Ok(pipes) => self.converse(&node.name, pipes, login),
            Err(error) => {
                let cause = format!("cannot run {}: {error}", self.rsh[0]);
                self.gathering.fail(cause.clone());
                Ended::Otherwise(cause)
            }
        }
    }

    /// Errors in writing are ignored, since a shell that has ended will say why.
    fn converse(&self, name: &str, Pipes { input, output }: Pipes, login: Login) -> Ended {
        let write =
            |bytes: &[u8]| (&*input.upgrade().ok_or(io::ErrorKind::BrokenPipe)?).write_all(bytes);
        _ = write(self.bootstrap.as_ref().map_or(&*self.secrets, |it| &it.script).as_bytes());
        let (mut login, mut said) = (Some(login), Vec::new());
        for line in lines(output) {
            match (line.split_once(MARKER).map(|(_, step)| step.trim()), &self.bootstrap) {
                (Some("in"), _) => {
                    login.take().into_iter().for_each(Login::succeed);
                    said.clear();
                }
                (Some("absent"), Some(Bootstrap { program, .. })) => {
                    info!("{name} is sent a copy of rcp-cast");
                    let mut steps = program.chunks(UPLOAD_STEP_BYTES);
                    _ = steps.try_for_each(|step| write(step).map(|()| self.gathering.wait_anew()));
                }
                (Some("ready"), Some(_)) => _ = write(self.secrets.as_bytes()),
                _ => {
                    info!("{name}: {}", printable(&line));
                    said.drain(..said.len().saturating_sub(KEPT_LINES));
                    said.push(line);
                }
            }
        }
        let cause = login.as_ref().and_then(|_| lasting_cause(&said)).or(said.last());
        let cause = cause.map_or("the remote shell ended without a word", |it| it).to_owned();
        match login.filter(|_| is_dropped(&said)).map(Login::was_dropped) {
            Some(()) => Ended::Dropped(cause),
            None => Ended::Otherwise(cause),
        }
    }
}

/// The lines that are not blank. A long one counts as several.
fn lines(mut output: impl BufRead) -> impl Iterator<Item = String> {
    let next = move || {
        let mut line = Vec::new();
        (&mut output)
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut line)
            .ok()
            .filter(|len| *len > 0)?;
        Some(String::from_utf8_lossy(&line).trim().to_owned())
    };
    iter::from_fn(next).filter(|line| !line.is_empty())
}

//! The remote shells as child processes.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rcp_sys::Key;
use tracing::info;

use crate::output::printable;

/// How long a remote shell may take to end by itself.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_LINE_BYTES: u64 = 1000;

/// The running remote shells. Dropping this ends them.
#[derive(Default)]
pub struct Shells(Vec<Child>);

impl Shells {
    /// Starts one, and gives it the key. Returns its standard error.
    pub fn start(&mut self, mut command: Command, key: &Key) -> io::Result<ChildStderr> {
        let mut shell =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        if let Some(input) = &mut shell.stdin {
            // A shell that has ended already will say why.
            let _ = writeln!(input, "{}", key.to_text().trim());
        }
        let errors = shell.stderr.take().expect("standard error is piped");
        self.0.push(shell);
        Ok(errors)
    }
}

impl Drop for Shells {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|shell| shell.stdin = None);
        let deadline = Instant::now() + EXIT_TIMEOUT;
        for shell in &mut self.0 {
            while matches!(shell.try_wait(), Ok(None)) && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(2));
            }
            let _ = shell.kill().and_then(|()| shell.wait());
        }
    }
}

/// Reads a remote shell's standard error to its end. The last line says why it ended.
pub fn last_error_line(errors: ChildStderr, name: &str) -> String {
    let mut errors = BufReader::new(errors);
    let (mut line, mut last) = (Vec::new(), "the remote shell ended without a word".to_owned());
    while (&mut errors).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|len| len > 0) {
        let text = String::from_utf8_lossy(&line).trim().to_owned();
        if !text.is_empty() {
            info!("{name}: {}", printable(&text));
            last = text;
        }
        line.clear();
    }
    last
}

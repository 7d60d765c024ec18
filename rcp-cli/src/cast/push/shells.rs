//! The remote shells as child processes.

use std::io::{self, BufReader, ErrorKind, PipeReader, PipeWriter};
use std::process::{Child, Command};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How long a remote shell may take to end by itself.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

/// Each with its standard input, which is held open until the end.
type Running = Vec<(Child, Option<Arc<PipeWriter>>)>;

/// The running remote shells, until they are ended.
pub struct Shells(Mutex<Option<Running>>);

pub struct Pipes {
    /// Weak, because the receiver is ended by closing it.
    pub input: Weak<PipeWriter>,
    /// Standard output and standard error together.
    pub output: BufReader<PipeReader>,
}

impl Shells {
    pub fn new() -> Self {
        Self(Mutex::new(Some(Vec::new())))
    }

    pub fn start(&self, mut command: Command) -> io::Result<Pipes> {
        let mut running = self.0.lock();
        let running = running.as_mut().ok_or(ErrorKind::Interrupted)?;
        running.retain_mut(|(shell, _)| matches!(shell.try_wait(), Ok(None)));
        let ((their_input, input), (output, their_output)) = (io::pipe()?, io::pipe()?);
        command.stdin(their_input).stdout(their_output.try_clone()?).stderr(their_output);
        let input = Arc::new(input);
        running.push((command.spawn()?, Some(Arc::clone(&input))));
        Ok(Pipes { input: Arc::downgrade(&input), output: BufReader::new(output) })
    }

    pub fn end(&self) {
        let mut running = self.0.lock().take().unwrap_or_default();
        running.iter_mut().for_each(|(_, input)| *input = None);
        let deadline = Instant::now() + EXIT_TIMEOUT;
        for (shell, _) in &mut running {
            while matches!(shell.try_wait(), Ok(None)) && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(2));
            }
            let _ = shell.kill().and_then(|()| shell.wait());
        }
    }
}

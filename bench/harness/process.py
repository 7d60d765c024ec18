"""Running commands, and waiting for them."""

import os
import re
import select
import shlex
import subprocess
import tempfile
import time
import weakref
from pathlib import Path

#: In memory, and gone with the script.
SCRATCH = Path("/run/scratch")
#: No command may take longer, in seconds.
PATIENCE = 180


class Failure(Exception):
    """Something could not be set up or measured."""


def run(*command, input=None):
    """Runs a command to its end, and returns its standard output."""
    words = list(map(str, command))
    done = subprocess.run(words, input=input, capture_output=True, text=True, timeout=PATIENCE)
    if done.returncode != 0:
        raise Failure(f"`{shlex.join(words)}` failed: {done.stderr.strip()}")
    return done.stdout


class Process:
    """A command in the background. Its output goes to files, so that it never waits for us."""

    def __init__(self, words, title):
        self.title = title
        self._output, self._errors = (tempfile.TemporaryFile(dir=SCRATCH) for _ in range(2))
        for file in (self._output, self._errors):
            weakref.finalize(self, file.close)
        streams = dict(stdin=subprocess.DEVNULL, stdout=self._output, stderr=self._errors)
        self._child = subprocess.Popen(words, **streams)
        self.pid = self._child.pid

    @property
    def output(self):
        return _contents(self._output)

    @property
    def log(self):
        return self.output + _contents(self._errors)

    @property
    def is_running(self):
        return self._child.poll() is None

    def wait(self, patience=PATIENCE):
        """Waits for it to succeed, and returns its standard output."""
        # Unlike `Popen.wait` with a timeout, this does not poll, which would disturb a core.
        if self.is_running and not _ends_within(self.pid, patience):
            self.stop()
            raise Failure(f"`{self.title}` did not end within {patience} s")
        if self._child.wait() != 0:
            raise Failure(f"`{self.title}` failed: {self.log.strip()[-1000:]}")
        return self.output

    def wait_until(self, is_ready):
        deadline = time.monotonic() + PATIENCE
        while not is_ready():
            if not self.is_running or time.monotonic() > deadline:
                raise Failure(f"`{self.title}` did not start: {self.log.strip()[-1000:]}")
            time.sleep(0.005)
        return self

    def wait_for_text(self, text):
        return self.wait_until(lambda: text in self.log)

    def wait_for_tcp_port(self, port):
        listening = re.compile(rf":{port:04X} 0+:0000 0A")
        tables = [Path(f"/proc/{self.pid}/net/{name}") for name in ("tcp", "tcp6")]
        return self.wait_until(lambda: any(listening.search(_text(table)) for table in tables))

    def stop(self):
        self._child.kill()
        self._child.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def _contents(file):
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")


def _text(path):
    try:
        return path.read_text()
    except OSError:
        return ""


def _ends_within(pid, seconds):
    with open(os.pidfd_open(pid)) as process:
        return bool(select.select([process], [], [], seconds)[0])

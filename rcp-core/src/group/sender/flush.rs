//! Which messages all members have confirmed, and which the application is waiting for.

#[derive(Debug, Default)]
pub(super) struct Flush {
    /// Every member has the messages below this.
    confirmed: u64,
    /// The latest flush waits for those below this.
    awaited: u64,
    is_poll_due: bool,
}

impl Flush {
    /// The application waits for the messages below `mark`.
    pub fn start(&mut self, mark: u64) {
        self.is_poll_due |= mark > self.confirmed.max(self.awaited);
        self.awaited = mark;
    }

    pub fn confirm(&mut self, mark: u64) {
        self.confirmed = self.confirmed.max(mark);
    }

    pub fn has_passed(&self, mark: u64) -> bool {
        self.confirmed >= mark
    }

    pub fn is_waiting(&self) -> bool {
        !self.has_passed(self.awaited)
    }

    /// Whether the members have yet to be polled for the latest flush. The caller polls them.
    pub fn take_poll(&mut self) -> bool {
        std::mem::take(&mut self.is_poll_due)
    }
}

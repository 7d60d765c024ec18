//! The way in which every socket and stream closes.

use std::io;

use super::handle::Handle;
use crate::Error;
use crate::driver::{Call, WaitError, WaitMode};
use crate::worker::Interest;

pub(crate) trait Close {
    fn handle(&self) -> &Handle;

    /// Has the protocol deliver what is queued and then finish. It may be called again.
    fn begin(&self, call: &mut Call<'_>);

    /// Reports what was lost, now that the protocol has finished.
    fn outcome(&self, call: &mut Call<'_>) -> io::Result<()>;

    /// Gives up what is still undelivered, and reports that.
    fn abort(&self, call: &mut Call<'_>) -> io::Result<()>;

    /// Closes gracefully, or abruptly if the time runs out. A call that may not wait, or is
    /// interrupted, leaves the closing to go on. In the first case that takes a background thread.
    fn close(&self, wait: &WaitMode<'_>) -> io::Result<()> {
        let mut call = self.handle().call()?;
        self.begin(&mut call);
        call.transmit();
        match call.wait(wait, &Interest::Closed) {
            Ok(()) => self.outcome(&mut call),
            Err(WaitError::TimedOut) => self.abort(&mut call),
            Err(WaitError::Dead(cause)) => self.abort(&mut call).map_err(|_| cause),
            Err(WaitError::WouldBlock) => {
                drop(call);
                self.handle().binding.driver.start_background()?;
                // The end of a call is what tells a new thread when to take over.
                self.handle().call()?.transmit();
                Err(WaitError::WouldBlock.into())
            }
            Err(interrupted) => Err(interrupted.into()),
        }
    }

    /// Closes for a drop, which has nobody to return a failure to.
    fn close_and_log(&self) {
        if let Err(error) = self.close(&self.handle().drop_mode())
            && !matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
            && Error::of(&error) != Some(&Error::Forked)
        {
            tracing::warn!("a dropped socket did not deliver everything: {error}");
        }
    }
}

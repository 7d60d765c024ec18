//! The application's choices about waiting.

use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

/// How a blocking call waits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// Spins for up to 100 us while most waits are shorter than a wake-up, and otherwise sleeps.
    #[default]
    Adaptive,
    /// Never sleeps. It takes a whole core, and still yields it to others who want it.
    Spin,
    /// Never spins.
    Sleep,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct WaitSettings {
    pub wait: Wait,
    pub interrupt: Option<Interrupt>,
}

/// The application's check of whether a blocking call should end.
#[derive(Clone)]
pub(crate) struct Interrupt(Arc<dyn Fn() -> bool + Send + Sync + RefUnwindSafe>);

impl Interrupt {
    pub fn new(check: impl Fn() -> bool + Send + Sync + RefUnwindSafe + 'static) -> Self {
        Self(Arc::new(check))
    }

    pub fn is_due(&self) -> bool {
        self.0()
    }
}

impl PartialEq for Interrupt {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Interrupt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Interrupt")
    }
}

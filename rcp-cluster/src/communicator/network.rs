//! A process's endpoint, which all its communicators share.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rcp_sys::Config;

use crate::Result;
use crate::endpoint::{Completion, Endpoint, Engine, Envelope, Guard, Name, Regions};

/// Where an operation's completion is left.
pub(super) type Slot = Arc<OnceLock<(Option<Envelope>, Result<()>)>>;

/// How often the function of [`Network::on_idle`] is called during a wait.
pub(super) const IDLE_INTERVAL: Duration = Duration::from_micros(200);

/// This process's place in the network.
pub struct Network {
    pub(super) endpoint: Endpoint<Slot>,
    pub(super) regions: Arc<Regions>,
    pub(super) config: Config,
    idle: Option<Box<dyn Fn() + Send + Sync>>,
}

impl Network {
    /// Binds a free port.
    pub fn bind(config: &Config) -> Result<Self> {
        let regions = Arc::<Regions>::default();
        let endpoint = Endpoint::bind(":0", config, Arc::clone(&regions))?;
        Ok(Self { endpoint, regions, config: config.clone(), idle: None })
    }

    /// Has calls that wait run `idle` several times a millisecond, as to keep another library going.
    pub fn on_idle(self, idle: impl Fn() + Send + Sync + 'static) -> Self {
        Self { idle: Some(Box::new(idle)), ..self }
    }

    /// What the other ranks need for [`Communicator::new`](super::Communicator::new).
    pub fn name(&self) -> Name {
        self.endpoint.name()
    }

    /// Makes progress until `outcome` has one.
    #[inline]
    pub(super) fn wait<T>(&self, mut outcome: impl FnMut(&mut Engine<Slot>) -> Option<T>) -> T {
        let mut look = |guard: &mut Guard<Slot>| {
            while let Some(Completion { context, envelope, result }) = guard.next_completion() {
                _ = context.set((envelope, result));
            }
            outcome(guard)
        };
        let timeout = if self.idle.is_some() { IDLE_INTERVAL } else { Duration::MAX };
        loop {
            let mut guard = self.endpoint.lock();
            let found = look(&mut guard).or_else(|| {
                guard.wait(timeout);
                look(&mut guard)
            });
            drop(guard);
            match found {
                Some(outcome) => return outcome,
                None => self.idle(),
            }
        }
    }

    pub(super) fn idle(&self) {
        self.idle.as_ref().inspect(|idle| idle());
    }
}

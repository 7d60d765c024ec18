//! Keys, and the check on every frame: a CRC32C when open, AES-256-GCM when keyed.

mod key;
mod seal;

pub use self::key::ClusterKey;
pub(crate) use self::key::Secret;
pub(crate) use self::seal::{Opener, Payload, Sealer};

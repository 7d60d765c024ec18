//! Keys, and the check on every frame: a CRC32C when open, AES-256-GCM when keyed.

mod cipher;
mod key;
mod seal;

pub(crate) use self::key::Secret;
pub use self::key::{ClusterKey, unguessable};
pub(crate) use self::seal::{Opener, Payload, Sealer};

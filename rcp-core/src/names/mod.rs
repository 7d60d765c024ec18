//! Finding a node by its name, much as multicast DNS does: a query goes to every process on the
//! link, and the node that has the name answers.
//!
//! A driver has one [`Resolver`], which asks, and one [`NameServer`], which answers. They serve all
//! its ports. [`query`](crate::query) has the frames.

mod lookup;
mod resolver;
mod server;

pub use self::lookup::{LookupError, Request};
pub use self::resolver::{LookupId, Resolver};
pub use self::server::{Addressing, Answer, Identity, NameServer};

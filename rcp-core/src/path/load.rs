//! What a frame has carried, which its sender must act on when it is acknowledged or lost.

use crate::send::Extent;
use crate::wire::Control;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Load {
    Data(Extent),
    ResentData(Extent),
    Control(Control),
    Ping(Ping),
    /// The list of this end's addresses.
    Addresses,
}

impl Load {
    #[inline]
    pub fn extent(self) -> Option<Extent> {
        match self {
            Self::Data(extent) | Self::ResentData(extent) => Some(extent),
            Self::Control(_) | Self::Ping(_) | Self::Addresses => None,
        }
    }
}

/// What a ping is for. The greater serves for the lesser too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Ping {
    /// To get an acknowledgement, which any later frame does as well.
    Probe,
    /// To tell of new credit or its lack. Later frames may not, so it is repeated if lost.
    Credit,
}

//! How an application names its streams.

/// Names one stream within its endpoint. It never comes to name another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StreamId {
    place: usize,
    generation: u64,
}

impl StreamId {
    pub(super) fn new(place: usize, generation: u64) -> Self {
        Self { place, generation }
    }

    /// Its place among the streams, which a later one may get too.
    #[inline]
    pub(super) fn place(self) -> usize {
        self.place
    }
}

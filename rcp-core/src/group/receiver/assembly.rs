//! From one sender's segments to its chunks.

use crate::limits::{MAX_BUNDLE_BYTES, credit_cost};
use crate::receive::{Chunk, Partial};
use crate::sequence::MessageIndex;
use crate::wire::FragmentHead;
use crate::{DropReason, Pool};

#[derive(Debug)]
pub(super) struct Assembly {
    /// Messages below this one were begun before the member joined.
    first: MessageIndex,
    latest: MessageIndex,
    max_message: usize,
    /// The ordered chunk in progress, and unordered ones with gaps; sorted by their first message.
    partials: Vec<(MessageIndex, Partial)>,
    partial_bytes: u64,
}

impl Assembly {
    pub fn new(first: MessageIndex, max_message: usize) -> Self {
        Self { first, latest: first, max_message, partials: Vec::new(), partial_bytes: 0 }
    }

    /// The length of the chunks that have begun to arrive.
    pub fn partial_bytes(&self) -> u64 {
        self.partial_bytes
    }

    /// Stores a fragment, which comes only once, and returns the chunk that it completes.
    /// `window_bytes` is how much the sender may have sent beyond the first gap.
    #[inline]
    pub fn add(
        &mut self,
        head: &FragmentHead,
        bytes: &[u8],
        window_bytes: u64,
        pool: &Pool,
    ) -> Result<Option<(MessageIndex, Chunk)>, DropReason> {
        let index = self.latest.expand(head.chunk);
        if index < self.first {
            return Ok(None);
        }
        self.latest = index;
        let place = match self.partials.binary_search_by_key(&index, |(index, _)| *index) {
            Ok(place) => place,
            Err(place) => {
                self.partial_bytes += credit_cost(head.len);
                let longest = if head.bundled { MAX_BUNDLE_BYTES } else { self.max_message };
                // Only the chunks at the two ends of the window can reach beyond it.
                if head.len as usize > longest
                    || self.partial_bytes > 2 * (window_bytes + self.max_message as u64)
                {
                    return Err(DropReason::Violation);
                }
                self.partials.insert(place, (index, Partial::new(head.len, pool)));
                place
            }
        };
        let (_, partial) = &mut self.partials[place];
        if partial.len() != head.len || partial.write(head.offset, bytes).is_err() {
            return Err(DropReason::Violation);
        }
        if !partial.is_whole() {
            return Ok(None);
        }
        self.partial_bytes -= credit_cost(head.len);
        let buffer = self.partials.remove(place).1.into_buffer();
        Ok(Some((index, Chunk::new(head, buffer)?)))
    }
}

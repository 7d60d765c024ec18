//! Tracks the pieces that a store still lacks, and stores those that arrive.

use anyhow::{Context, Result, ensure};

use super::delta::{Copier, Patchable, Reusable};
use super::store::Store;
use crate::cast::batch::Batch;
use crate::cast::pieces::{Layout, PieceSet, numbers_from};
use crate::cast::protocol::MAX_REQUEST_PIECES;

pub struct Gaps<'a> {
    layout: &'a Layout,
    lacking: PieceSet,
    /// The first piece that is lacking.
    first: Option<usize>,
    patchable: Patchable,
    copier: Copier,
    store: &'a mut dyn Store,
}

/// How much of a batch was of use.
#[derive(Debug, Default)]
pub struct Taken {
    pub pieces: usize,
    pub bytes: u64,
}

impl<'a> Gaps<'a> {
    pub fn new(
        layout: &'a Layout,
        lacking: PieceSet,
        patchable: Patchable,
        store: &'a mut dyn Store,
    ) -> Self {
        Self {
            layout,
            first: lacking.first_one(),
            lacking,
            patchable,
            copier: Copier::default(),
            store,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.first.is_none()
    }

    /// The lacking pieces, as they are attached to `Ready`.
    pub fn encoded(&self) -> &[u8] {
        self.lacking.as_raw_slice()
    }

    /// The first lacking pieces, as many as fit in `max_bytes` and in one request.
    pub fn leading(&self, max_bytes: usize) -> Vec<usize> {
        let numbers = self.first.into_iter().flat_map(|first| numbers_from(&self.lacking, first));
        self.layout.leading(numbers, max_bytes, MAX_REQUEST_PIECES)
    }

    /// Tells the store that the sender goes ahead.
    pub fn begin(&mut self) -> Result<()> {
        self.store.begin()
    }

    /// Stores a piece from an old file. Returns how many more bytes are lacking if that has changed.
    pub fn reuse(&mut self, reusable: &Reusable) -> Result<u64> {
        let (number, piece) = (reusable.number, self.layout.piece(reusable.number));
        if self.copier.copy((piece, reusable), None, self.store)? {
            return Ok(0);
        }
        self.lacking.set(number, true);
        self.first = Some(self.first.map_or(number, |first| first.min(number)));
        Ok(piece.len as u64)
    }

    /// Stores what it can use of a batch.
    pub fn take(&mut self, Batch { numbers, blocks, data }: Batch) -> Result<Taken> {
        let (mut data, mut taken) = (&*data, Taken::default());
        for number in numbers {
            ensure!(number < self.layout.count(), "the sender sent a piece that it never offered");
            let piece = self.layout.piece(number);
            let len = blocks.map_or(piece.len, |blocks| blocks.bytes(piece.len));
            let content = data.split_off(..len).context("the sender cut a piece short")?;
            let is_first = self.first == Some(number);
            if !self.lacking[number] || self.store.needs_order() && !is_first {
                continue;
            }
            let is_stored = match (blocks, self.patchable.remove(&number)) {
                (None, _) => self.store.write(piece, content).map(|()| true)?,
                (Some(blocks), Some(old)) => {
                    self.copier.copy((piece, &old), Some((blocks, content)), self.store)?
                }
                (Some(_), None) => false,
            };
            if !is_stored {
                continue;
            }
            self.lacking.set(number, false);
            if is_first {
                self.first = numbers_from(&self.lacking, number).next();
            }
            taken.pieces += 1;
            taken.bytes += piece.len as u64;
        }
        Ok(taken)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cast::manifest::tests::{entry, file, manifest};
    use crate::cast::recv::store::Sink;

    /// Keeps what is written, in the order of writing.
    #[derive(Default)]
    struct Recorder<const IS_SEQUENTIAL: bool>(Vec<u8>);

    impl<const IS_SEQUENTIAL: bool> Sink for Recorder<IS_SEQUENTIAL> {
        const IS_SEQUENTIAL: bool = IS_SEQUENTIAL;

        fn write_at(&mut self, _offset: u64, data: &[u8]) -> Result<()> {
            self.0.extend(data);
            Ok(())
        }

        fn close(&mut self) -> Result<Vec<String>> {
            Ok(Vec::new())
        }
    }

    /// Offers batches to a store that lacks three pieces of one byte. Returns those left.
    fn offer(store: &mut dyn Store, batches: &[(&[usize], &str)]) -> Result<Vec<usize>> {
        let layout = Layout::of(&manifest([entry(None, "file", file(5, &[(1, 2), (3, 4)]))]))?;
        let mut gaps = Gaps::new(&layout, !layout.no_pieces(), Patchable::new(), store);
        for (numbers, data) in batches {
            gaps.take(Batch {
                numbers: numbers.to_vec(),
                blocks: None,
                data: data.as_bytes().into(),
            })?;
        }
        let left = gaps.leading(usize::MAX);
        assert_eq!(gaps.is_closed(), left.is_empty());
        Ok(left)
    }

    #[test]
    fn each_piece_is_stored_once_and_in_order_where_that_is_needed() {
        let batches: [(&[usize], _); 2] = [(&[1, 2], "bc"), (&[0, 1], "ab")];
        let (mut disk, mut pipe) = (Recorder::<false>::default(), Recorder::<true>::default());
        assert!(offer(&mut disk, &batches).unwrap().is_empty());
        assert_eq!(disk.0, b"bca");
        assert_eq!(offer(&mut pipe, &batches).unwrap(), [2]);
        assert_eq!(pipe.0, b"ab");
    }

    #[test]
    fn a_batch_that_does_not_fit_the_manifest_is_refused() {
        let refusal = |batch| offer(&mut Recorder::<false>::default(), &[batch]).unwrap_err();
        assert!(refusal((&[3], "d")).to_string().contains("never offered"));
        assert!(refusal((&[0, 1], "a")).to_string().contains("cut a piece short"));
    }
}

//! Pieces on their way: their numbers, their bytes, and a BLAKE3 hash of both.
//!
//! One hash covers many small files, which lets BLAKE3 use its vector instructions. It is keyed
//! by the transfer's id, so a batch of another transfer never passes.

use anyhow::{Result, ensure};
use blake3::OUT_LEN;

use super::protocol::{BATCH_TAG, TransferId};

/// The most pieces in one batch. Their bytes together are no more than one full piece.
pub const MAX_BATCH_PIECES: usize = 1024;

/// A batch whose hash was right.
#[derive(Debug, PartialEq, Eq)]
pub struct Batch<'a> {
    pub numbers: Vec<usize>,
    /// The pieces' bytes, one after another.
    pub data: &'a [u8],
}

impl<'a> Batch<'a> {
    /// Encodes a batch of `len` bytes, which `fill` supplies.
    pub fn build(
        transfer: TransferId,
        numbers: &[usize],
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Vec<u8>> {
        let header = postcard::to_stdvec(&(BATCH_TAG, numbers))?;
        let mut encoded = vec![0; header.len() + len + OUT_LEN];
        let (body, hash) = encoded.split_at_mut(header.len() + len);
        body[..header.len()].copy_from_slice(&header);
        fill(&mut body[header.len()..])?;
        hash.copy_from_slice(blake3::keyed_hash(&transfer.0, body).as_bytes());
        Ok(encoded)
    }

    pub fn verify(transfer: TransferId, encoded: &'a [u8]) -> Result<Self> {
        let (body, hash) = encoded.split_at(encoded.len().saturating_sub(OUT_LEN));
        ensure!(
            blake3::keyed_hash(&transfer.0, body) == *hash,
            "data arrived with a wrong BLAKE3 hash; suspect the memory of this node or the sender"
        );
        let ((_tag, numbers), data) = postcard::take_from_bytes::<(u8, _)>(body)?;
        Ok(Self { numbers, data })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    const TRANSFER: TransferId = TransferId([1; 32]);

    fn sample() -> Vec<u8> {
        Batch::build(TRANSFER, &[3, 900], 10, |room| Ok((&b"two pieces"[..]).read_exact(room)?))
            .unwrap()
    }

    #[test]
    fn a_batch_gives_back_what_was_put_in() {
        let expected = Batch { numbers: vec![3, 900], data: b"two pieces" };
        assert_eq!(Batch::verify(TRANSFER, &sample()).unwrap(), expected);
    }

    #[test]
    fn any_changed_or_missing_byte_is_caught() {
        for at in 0..sample().len() {
            let mut damaged = sample();
            damaged[at] ^= 1;
            assert!(Batch::verify(TRANSFER, &damaged).is_err());
            assert!(Batch::verify(TRANSFER, &sample()[..at]).is_err());
        }
    }

    #[test]
    fn another_transfers_batch_is_refused() {
        assert!(Batch::verify(TransferId([2; 32]), &sample()).is_err());
    }
}

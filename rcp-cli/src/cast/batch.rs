//! Pieces on their way: their numbers, their bytes, and a BLAKE3 hash of both.
//!
//! One hash covers many small files, which lets BLAKE3 use its vector instructions. It is keyed
//! by the transfer's id, so a batch of another transfer never passes.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use blake3::OUT_LEN;
use zstd::bulk::Compressor;

use super::blocks::Blocks;
use super::pieces::PIECE_BYTES;
use super::protocol::{BATCH_TAG, TransferId};

/// The most pieces in one batch. Their bytes together are no more than one full piece.
pub const MAX_BATCH_PIECES: usize = 1024;
/// No encoded batch is longer.
pub const MAX_BATCH_BYTES: usize = PIECE_BYTES + 16 * MAX_BATCH_PIECES;
/// Compression must save this part of the bytes, or they go as they are.
const LEAST_SAVING: usize = 16;

/// A batch whose hash was right.
#[derive(Debug, PartialEq, Eq)]
pub struct Batch<'a> {
    pub numbers: Vec<usize>,
    /// Set if it has only these blocks of one piece.
    pub blocks: Option<Blocks>,
    /// The pieces' bytes, one after another.
    pub data: Cow<'a, [u8]>,
}

/// A batch as it is sent.
#[derive(Debug)]
pub struct Encoded {
    pub bytes: Vec<u8>,
    pub is_compressed: bool,
}

impl<'a> Batch<'a> {
    /// Encodes a batch of `len` bytes, which `fill` supplies.
    pub fn build(
        transfer: TransferId,
        (numbers, blocks): (&[usize], Option<Blocks>),
        len: usize,
        compressor: Option<&mut Compressor>,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Encoded> {
        let header =
            |is_compressed| postcard::to_stdvec(&(BATCH_TAG, numbers, blocks, is_compressed));
        let mut bytes = header(false)?;
        let start = bytes.len();
        bytes.reserve_exact(len + OUT_LEN);
        bytes.resize(start + len, 0);
        fill(&mut bytes[start..])?;
        let compressed = compressor.map(|it| it.compress(&bytes[start..])).transpose()?;
        let compressed = compressed.filter(|it| it.len() < len - len / LEAST_SAVING);
        if let Some(compressed) = &compressed {
            bytes = [&header(true)?[..], compressed].concat();
        }
        bytes.extend(blake3::keyed_hash(&transfer.0, &bytes).as_bytes());
        Ok(Encoded { bytes, is_compressed: compressed.is_some() })
    }

    pub fn verify(transfer: TransferId, encoded: &'a [u8]) -> Result<Self> {
        let (body, hash) = split_hash(encoded);
        ensure!(
            blake3::keyed_hash(&transfer.0, body) == *hash,
            "data arrived with a wrong BLAKE3 hash; suspect the memory of this node or the sender"
        );
        let ((_tag, numbers, blocks, is_compressed), data) =
            postcard::take_from_bytes::<(u8, _, _, _)>(body)?;
        let data = if is_compressed {
            let expanded = zstd::bulk::decompress(data, PIECE_BYTES);
            expanded.context("the sender's batch does not expand to a piece or less")?.into()
        } else {
            data.into()
        };
        Ok(Self { numbers, blocks, data })
    }
}

/// An encoded batch's body, and the hash that it claims to have.
pub fn split_hash(encoded: &[u8]) -> (&[u8], &[u8]) {
    encoded.split_at(encoded.len().saturating_sub(OUT_LEN))
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    const TRANSFER: TransferId = TransferId([1; 32]);

    fn sample() -> Vec<u8> {
        encode(b"two pieces", None).bytes
    }

    fn encode(mut data: &[u8], compressor: Option<&mut Compressor>) -> Encoded {
        let len = data.len();
        Batch::build(
            TRANSFER,
            (&[3, 900], None),
            len,
            compressor,
            |room| Ok(data.read_exact(room)?),
        )
        .unwrap()
    }

    #[test]
    fn only_data_that_shrinks_is_compressed_and_none_expands_past_a_piece() {
        let compressor = &mut Compressor::new(1).unwrap();
        let noise = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(PIECE_BYTES));
        for (data, shrinks) in [(noise, false), (b"text ".repeat(50_000), true), (vec![], false)] {
            let Encoded { bytes, is_compressed } = encode(&data, Some(compressor));
            assert_eq!((is_compressed, bytes.len() < data.len()), (shrinks, shrinks));
            assert_eq!(Batch::verify(TRANSFER, &bytes).unwrap().data, data);
        }
        let bomb = encode(&vec![0; PIECE_BYTES + 1], Some(compressor)).bytes;
        assert!(Batch::verify(TRANSFER, &bomb).unwrap_err().to_string().contains("expand"));
    }

    #[test]
    fn a_batch_gives_back_what_was_put_in() {
        let expected = Batch { numbers: vec![3, 900], blocks: None, data: b"two pieces".into() };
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

//! The sender signs each batch that is relayed, since a relay knows the key of its hash.
//!
//! A *frame* is a batch's length in 4 little-endian bytes, an Ed25519 signature, and the batch.

use anyhow::{Context, Result};
use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use bytes::Bytes;

use crate::cast::batch::{MAX_BATCH_BYTES, split_hash};
use crate::cast::protocol::PublicKey;

const LEN_BYTES: usize = 4;
pub const FRAME_HEAD_BYTES: usize = LEN_BYTES + 64;

pub struct Signer(Ed25519KeyPair);

impl Signer {
    pub fn new() -> Result<Self> {
        Ed25519KeyPair::generate().map(Self).context("cannot make a signing key")
    }

    pub fn public_key(&self) -> PublicKey {
        self.0.public_key().as_ref().try_into().expect("it is an Ed25519 key")
    }

    /// What goes before the batch, in the frame that begins at `offset`.
    pub fn head(&self, offset: u64, batch: &[u8]) -> Bytes {
        let signature = self.0.sign(&signed(offset, batch));
        [&(batch.len() as u32).to_le_bytes(), signature.as_ref()].concat().into()
    }
}

/// The length of the batch behind this head, if a batch can be that long.
pub fn batch_len(head: &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(*head.first_chunk()?) as usize).filter(|len| *len <= MAX_BATCH_BYTES)
}

/// Whether the sender has put a batch with this hash at `offset`. The hash itself is not checked.
pub fn verify(key: &PublicKey, offset: u64, head: &[u8], batch: &[u8]) -> bool {
    UnparsedPublicKey::new(&ED25519, key).verify(&signed(offset, batch), &head[LEN_BYTES..]).is_ok()
}

fn signed(offset: u64, batch: &[u8]) -> Vec<u8> {
    [&offset.to_le_bytes(), &(batch.len() as u64).to_le_bytes(), split_hash(batch).1].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_holds_for_one_hash_at_one_offset_under_one_key() {
        let (signer, batch) = (Signer::new().unwrap(), [7; 40]);
        let (key, head) = (signer.public_key(), signer.head(5, &batch));
        assert_eq!((head.len(), batch_len(&head)), (FRAME_HEAD_BYTES, Some(40)));
        assert!(verify(&key, 5, &head, &batch));
        assert!(!verify(&key, 6, &head, &batch) && !verify(&key, 5, &head, &[8; 40]));
        assert!(!verify(&Signer::new().unwrap().public_key(), 5, &head, &batch));
    }
}

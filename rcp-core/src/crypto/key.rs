//! Secrets, and what is derived from them.

use std::fmt;

use aws_lc_rs::aead::{AES_256_GCM, LessSafeKey, UnboundKey};
use aws_lc_rs::{hkdf, hmac};
use zeroize::Zeroizing;

/// Key material that is wiped when dropped and never printed.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Secret(Zeroizing<[u8; 32]>);

impl Secret {
    pub fn new(bytes: [u8; 32]) -> Self {
        Self(Zeroizing::new(bytes))
    }

    pub fn random() -> Self {
        let mut secret = Self::new([0; 32]);
        // Not AWS-LC's generator, which spends tens of milliseconds seeding itself.
        getrandom::fill(&mut *secret.0).expect("the system has a random source");
        secret
    }

    pub fn expose(&self) -> &[u8; 32] {
        &self.0
    }

    /// The cipher for one epoch of frame numbers.
    pub fn frame_key(&self, epoch: u64) -> LessSafeKey {
        LessSafeKey::new(
            self.expand::<_, UnboundKey>(&[b"rcp frames", &epoch.to_be_bytes()], &AES_256_GCM),
        )
    }

    fn expand<L: hkdf::KeyType, K: for<'a> From<hkdf::Okm<'a, L>>>(
        &self,
        info: &[&[u8]],
        kind: L,
    ) -> K {
        let secret = hkdf::Prk::new_less_safe(hkdf::HKDF_SHA256, self.expose());
        secret.expand(info, kind).expect("one key is within HKDF's output limit").into()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// A number that nobody can predict, for nonces and seeds.
pub fn unguessable() -> u64 {
    getrandom::u64().expect("the system has a random source")
}

/// The one secret that the nodes of a cluster share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterKey(Secret);

impl ClusterKey {
    /// The key with these bytes.
    pub fn new(bytes: [u8; 32]) -> Self {
        Self(Secret::new(bytes))
    }

    /// A fresh random key.
    pub fn generate() -> Self {
        Self(Secret::random())
    }

    /// The key's bytes.
    pub fn expose(&self) -> &[u8; 32] {
        self.0.expose()
    }

    /// The key that signs answers to queries.
    pub(crate) fn answer_key(&self) -> hmac::Key {
        self.0.expand(&[b"rcp answers"], hmac::HMAC_SHA256)
    }
}

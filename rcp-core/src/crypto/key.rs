//! Secrets, and what is derived from them.

use std::fmt;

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

    /// The key that frames are sealed with.
    pub(super) fn frame_key(&self) -> Zeroizing<[u8; 16]> {
        let expanded = self.expand(b"rcp frames");
        Zeroizing::new(std::array::from_fn(|index| expanded.0[index]))
    }

    fn expand(&self, info: &[u8]) -> Self {
        let (secret, mut output) =
            (hkdf::Prk::new_less_safe(hkdf::HKDF_SHA256, self.expose()), Self::new([0; 32]));
        let filled =
            secret.expand(&[info], hkdf::HKDF_SHA256).and_then(|it| it.fill(&mut *output.0));
        filled.expect("the output is as long as the hash");
        output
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
        hmac::Key::new(hmac::HMAC_SHA256, self.0.expand(b"rcp answers").expose())
    }
}

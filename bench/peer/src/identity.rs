//! A throwaway certificate, and TLS set up for speed.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rcgen::{CertifiedKey, KeyPair};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

pub const SERVER_NAME: &str = "server.invalid";

pub struct Identity(CertifiedKey<KeyPair>);

impl Identity {
    /// Also writes the certificate to `path`.
    pub fn generate(path: &Path) -> Result<Self> {
        let certified = rcgen::generate_simple_self_signed([SERVER_NAME.into()])?;
        fs::write(path, certified.cert.pem())?;
        Ok(Self(certified))
    }

    pub fn for_rustls(&self) -> Result<ServerConfig> {
        let key = PrivateKeyDer::Pkcs8(self.0.signing_key.serialize_der().into());
        let builder = ServerConfig::builder_with_provider(fastest_provider().into());
        let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
        Ok(builder.with_single_cert(vec![self.0.cert.der().clone()], key)?)
    }

    pub fn for_tonic(&self) -> tonic::transport::Identity {
        tonic::transport::Identity::from_pem(self.0.cert.pem(), self.0.signing_key.serialize_pem())
    }
}

pub fn trusting(certificate: &Path) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(certificate)?)?;
    let builder = ClientConfig::builder_with_provider(fastest_provider().into());
    Ok(builder
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth()
        .into())
}

/// AES-128-GCM is faster than the AES-256-GCM that rustls prefers.
pub fn fastest_provider() -> CryptoProvider {
    let cipher_suites = vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256];
    CryptoProvider { cipher_suites, ..aws_lc_rs::default_provider() }
}

//! The cluster key, and the mutual TLS that is derived from it.
//!
//! Every process derives the same Ed25519 certificate authority from the key, signs a fresh certificate of its own with
//! it, and trusts nothing else. Knowing the key is thus what it means to belong to the cluster.

use std::sync::Arc;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ED25519};
use ring::hkdf;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::WebPkiClientVerifier;

use crate::Error;

/// The name in every certificate. Hosts are told apart by address, not by name.
pub(crate) const PEER_NAME: &str = "baton";

const MIN_KEY_CHARS: usize = 32;

/// What precedes the 32-byte seed in a PKCS #8 Ed25519 key (RFC 8410, section 7).
const ED25519_PKCS8_PREFIX: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

/// This process's credentials in the cluster.
#[derive(Clone)]
pub struct ClusterKey {
    pub(crate) client: Arc<QuicClientConfig>,
    pub(crate) server: Arc<QuicServerConfig>,
}

impl ClusterKey {
    pub fn new(secret: &str) -> Result<Self, Error> {
        match secret.chars().count() {
            short @ ..MIN_KEY_CHARS => Err(Error::ShortKey(short)),
            _ => Self::derive(secret, secret).map_err(Error::tls),
        }
    }

    /// Credentials that trust the holders of one secret and prove another. Only an impostor's two differ.
    pub(crate) fn derive(trusted: &str, proved: &str) -> Result<Self, Box<dyn std::error::Error>> {
        let own_key = KeyPair::generate_for(&PKCS_ED25519)?;
        let certificate = CertificateParams::new([PEER_NAME.to_owned()])?.signed_by(&own_key, &*authority(proved)?)?;
        let chain = vec![certificate.into()];
        let private = || PrivatePkcs8KeyDer::from(own_key.serialize_der()).into();
        let mut roots = rustls::RootCertStore::empty();
        roots.add(authority(trusted)?.der().clone())?;
        let roots = Arc::new(roots);

        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let client = rustls::ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots.clone())
            .with_client_auth_cert(chain.clone(), private())?;
        let server = rustls::ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(WebPkiClientVerifier::builder_with_provider(roots, provider).build()?)
            .with_single_cert(chain, private())?;
        Ok(Self { client: Arc::new(client.try_into()?), server: Arc::new(server.try_into()?) })
    }
}

fn authority(secret: &str) -> Result<CertifiedIssuer<'static, KeyPair>, Box<dyn std::error::Error>> {
    let mut seed = [0; 32];
    hkdf::Salt::new(hkdf::HKDF_SHA256, b"baton cluster key")
        .extract(secret.as_bytes())
        .expand(&[b"certificate authority"], hkdf::HKDF_SHA256)
        .and_then(|material| material.fill(&mut seed))
        .map_err(|_| "key derivation failed")?;
    let pkcs8 = PrivatePkcs8KeyDer::from([&ED25519_PKCS8_PREFIX[..], &seed].concat());
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.distinguished_name.push(DnType::CommonName, "Baton cluster");
    Ok(CertifiedIssuer::self_signed(params, KeyPair::try_from(&pkcs8)?)?)
}

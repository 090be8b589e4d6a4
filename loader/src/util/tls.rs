//! The cryptography of Ratel's own TLS connections.

#[expect(
    deprecated,
    reason = "it has no post-quantum exchange, but the quote verifier has it already"
)]
pub fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

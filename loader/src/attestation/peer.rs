//! A TLS server that may be an enclave. The handshake shows that it holds its certificate's key, and
//! only the quote in that certificate can show who it is.

use super::quote::Quote;
use crate::keys::certificate;
use crate::util::failure::Failure;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

const TIMEOUT: Duration = Duration::from_secs(10);
/// PostgreSQL's request for TLS: its length, and its code.
const SSL_REQUEST: [u32; 2] = [8, 80_877_103];

#[derive(Clone)]
pub struct Peer {
    host: String,
    port: u16,
    is_postgresql: bool,
}

impl FromStr for Peer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const HELP: &str = "write https://HOST:PORT, tls://HOST:PORT or postgresql://HOST:PORT";
        let (scheme, rest) = text.split_once("://").unwrap_or(("tls", text));
        let uri: ureq::http::Uri = format!("https://{rest}").parse().or(Err(HELP))?;
        let (usual, is_postgresql) = match &scheme.to_lowercase()[..] {
            "https" => (Some(443), false),
            "tls" => (None, false),
            "postgres" | "postgresql" => (Some(5432), true),
            _ => return Err(HELP),
        };
        let (authority, host) = uri.authority().zip(uri.host()).ok_or(HELP)?;
        let port =
            uri.port_u16().or(usual.filter(|_| authority.as_str().ends_with(host))).ok_or(HELP)?;
        Ok(Self { host: host.trim_matches(['[', ']']).into(), port, is_postgresql })
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { host, port, .. } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[derive(Debug)]
struct HoldsItsKey(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for HoldsItsKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

pub fn runtime() -> Result<tokio::runtime::Runtime, Failure> {
    let built = tokio::runtime::Builder::new_current_thread().enable_all().build();
    built.map_err(|error| {
        Failure::new(format_args!("cannot use the network: {error}"), "raise `ulimit -n`")
    })
}

impl Peer {
    /// Also gives its certificate, in DER. Nothing may be sent before that has been judged.
    pub async fn connect(&self) -> io::Result<(TlsStream<TcpStream>, Vec<u8>)> {
        let provider = Arc::new(crate::util::tls::provider());
        let verifier = Arc::new(HoldsItsKey(provider.signature_verification_algorithms));
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?;
        // Each connection has a configuration of its own, so none is resumed without that proof.
        let config =
            builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth();
        let name = ServerName::try_from(self.host.clone()).map_err(io::Error::other)?;
        let connect = async {
            let mut stream = TcpStream::connect((&self.host[..], self.port)).await?;
            stream.set_nodelay(true)?;
            if self.is_postgresql {
                stream.write_all(SSL_REQUEST.map(u32::to_be_bytes).as_flattened()).await?;
                (stream.read_u8().await? == b'S')
                    .then_some(())
                    .ok_or(io::Error::other("it has TLS turned off"))?;
            }
            TlsConnector::from(Arc::new(config)).connect(name, stream).await
        };
        let stream = tokio::time::timeout(TIMEOUT, connect)
            .await
            .map_err(|_| io::Error::other("it gave no answer in 10 seconds"))??;
        let first =
            stream.get_ref().1.peer_certificates().and_then(|it| it.first()).map(|it| it.to_vec());
        Ok((stream, first.unwrap_or_default()))
    }

    pub fn failure(&self, error: io::Error) -> Failure {
        match error.get_ref().and_then(|it| it.downcast_ref()) {
            Some(Error::InvalidCertificate(_)) => Failure::new(
                format_args!("{self} has not shown that it holds its certificate's key: {error}"),
                "do not trust this peer: it may have copied the certificate from someone else",
            )
            .with_status(super::REJECTED),
            _ => Failure::new(
                format_args!("cannot make a TLS connection to {self}: {error}"),
                "check the address, and that the server uses TLS there",
            ),
        }
    }

    /// With the report data that would vouch for the certificate's key.
    pub fn quote_in(&self, certificate: &[u8]) -> Result<(Quote, [u8; 64]), Failure> {
        let found =
            certificate::parse(certificate).and_then(|it| Some((it.quote?, it.report_data)));
        let outcome = found
            .ok_or("its certificate carries none")
            .and_then(|(quote, data)| Ok((Quote::parse(&quote)?, data)));
        outcome.map_err(|cause| {
            Failure::new(
                format_args!("{self} shows no quote: {cause}"),
                "have the server use the key and the certificate of `ra_tls`",
            )
        })
    }
}

//! Pulls from a registry, with the credentials that Docker or Podman has for it.

use super::Digest;
use crate::keys::user_keys::xdg_directory;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use futures_util::StreamExt;
use oci_client::client::{ClientConfig, ClientProtocol, SizedStream};
use oci_client::errors::OciDistributionError;
use oci_client::manifest as kinds;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};
use std::error::Error;
use std::io::{self, Cursor, Read};
use std::net::IpAddr;
use std::time::Duration;
use tokio::runtime::Runtime;

const TIMEOUT: Duration = Duration::from_secs(30);
const KINDS: [&str; 4] = [
    kinds::OCI_IMAGE_INDEX_MEDIA_TYPE,
    kinds::OCI_IMAGE_MEDIA_TYPE,
    kinds::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    kinds::IMAGE_MANIFEST_MEDIA_TYPE,
];

pub struct Registry {
    reference: Reference,
    credentials: RegistryAuth,
    /// The one to use, and after it any that has yet to be tried.
    clients: Vec<Client>,
    runtime: Runtime,
}

fn failure(error: impl Error) -> io::Error {
    let causes = std::iter::successors(Some(&error as &dyn Error), |it| (*it).source());
    io::Error::new(
        io::ErrorKind::ConnectionRefused,
        Vec::from_iter(causes.map(|it| it.to_string())).join(": "),
    )
}

fn credentials(registry: &str) -> io::Result<RegistryAuth> {
    let name = if registry == "docker.io" { "https://index.docker.io/v1/" } else { registry };
    // Where Podman keeps those that are to outlast a reboot.
    let lasting = || {
        let path = xdg_directory("XDG_CONFIG_HOME", ".config")?.join("containers/auth.json");
        docker_credential::get_credential_from_reader(std::fs::File::open(path).ok()?, registry)
            .ok()
    };
    match docker_credential::get_credential(name).or_else(|error| {
        docker_credential::get_podman_credential(registry).ok().or_else(lasting).ok_or(error)
    }) {
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            Ok(RegistryAuth::Basic(user, password))
        }
        Ok(DockerCredential::IdentityToken(token)) => {
            Ok(RegistryAuth::Basic("<token>".into(), token))
        }
        Err(CredentialRetrievalError::CredentialDecodingError) => {
            Err(failure(io::Error::other("Docker's credentials for it are malformed")))
        }
        Err(_) => Ok(RegistryAuth::Anonymous),
    }
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.rsplit_once(':').map_or(registry, |it| it.0);
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|it: IpAddr| it.is_loopback())
}

impl Registry {
    /// As for Docker, only a registry on this machine may do without TLS.
    pub fn open(reference: &str) -> io::Result<Self> {
        let no_such = |_| {
            io::Error::new(
                io::ErrorKind::NotFound,
                "it is neither a file nor the name of an image in a registry",
            )
        };
        let reference: Reference = reference.parse().map_err(no_such)?;
        let _ = crate::util::tls::provider().install_default();
        let client = |protocol| {
            let (read_timeout, connect_timeout) = (Some(TIMEOUT), Some(TIMEOUT));
            Client::try_from(ClientConfig {
                protocol,
                read_timeout,
                connect_timeout,
                ..ClientConfig::default()
            })
            .map_err(failure)
        };
        let protocols = [ClientProtocol::Https]
            .into_iter()
            .chain(is_loopback(reference.registry()).then_some(ClientProtocol::Http));
        Ok(Self {
            credentials: credentials(reference.registry())?,
            clients: protocols.map(client).collect::<io::Result<_>>()?,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            reference,
        })
    }

    /// With `None`, the one that the reference names.
    pub fn manifest(&mut self, digest: Option<&Digest>) -> io::Result<Vec<u8>> {
        let reference = digest
            .map_or(self.reference.clone(), |it| self.reference.clone_with_digest(it.to_string()));
        loop {
            match self.runtime.block_on(self.clients[0].pull_manifest_raw(
                &reference,
                &self.credentials,
                &KINDS,
            )) {
                Err(OciDistributionError::RequestError(_)) if self.clients.len() > 1 => {
                    _ = self.clients.remove(0)
                }
                outcome => {
                    self.clients.truncate(1);
                    return outcome.map(|(bytes, _)| bytes.into()).map_err(failure);
                }
            }
        }
    }

    /// Only after [`Self::manifest`], which logs in.
    pub fn blob(&self, digest: &Digest) -> io::Result<impl Read + '_> {
        let digest = digest.to_string();
        let stream =
            self.runtime.block_on(self.clients[0].pull_blob_stream(&self.reference, &digest[..]));
        Ok(Blob(&self.runtime, stream.map_err(failure)?, Cursor::default()))
    }
}

struct Blob<'a>(&'a Runtime, SizedStream, Cursor<Vec<u8>>);

impl Read for Blob<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Self(runtime, stream, piece) = self;
        while piece.position() == piece.get_ref().len() as u64 {
            let Some(next) = runtime.block_on(stream.stream.next()) else { break };
            *piece = Cursor::new(next.map_err(failure)?.into());
        }
        piece.read(into)
    }
}

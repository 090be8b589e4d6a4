//! What the first process makes or fetches before the program starts, and hands to its children.

use crate::key_server::Connection;
use crate::{Host, saved_fields};
use alloc::vec::Vec;
use ratel_abi::manifest::Manifest;
use ratel_secrets::{certificate, new_key};
use zeroize::Zeroizing;

pub struct Secrets {
    run_key: Zeroizing<[u8; 32]>,
    /// In the order of the manifest's names.
    pub(crate) provisioned: Zeroizing<Vec<Vec<u8>>>,
    pub tls_key: Zeroizing<Vec<u8>>,
    pub tls_certificate: Vec<u8>,
}

saved_fields!(Secrets { run_key, provisioned, tls_key, tls_certificate });

impl Secrets {
    pub(crate) fn obtain(host: &'static Host, manifest: &Manifest) -> (Self, Option<Connection>) {
        let (tls_key, tls_certificate) = if manifest.has_tls_identity {
            tls_identity(host, &manifest.tls_names)
        } else {
            Default::default()
        };
        let (connection, provisioned) =
            manifest.key_server.as_ref().map(|server| Connection::begin(host, server)).unzip();
        let secrets = Self {
            run_key: host.random_key().into(),
            provisioned: provisioned.unwrap_or_default(),
            tls_key: tls_key.into(),
            tls_certificate,
        };
        (secrets, connection)
    }

    /// A key that only the processes of this run know.
    pub fn run_key(&self, purpose: &[u8]) -> Zeroizing<[u8; 32]> {
        Zeroizing::new(blake3::keyed_hash(&self.run_key, purpose).into())
    }
}

pub(crate) fn quote(host: &Host, data: &[u8]) -> Vec<u8> {
    host.quote(data).unwrap_or_else(|_| {
        host.abort(format_args!("the manifest's `ra_tls` or `key_server` needs a quote"))
    })
}

fn tls_identity(host: &Host, names: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let key = new_key(|| host.random_key());
    let quote = quote(host, &certificate::report_data(&key));
    (certificate::key_file(&key), certificate::certificate_file(&key, names, &quote))
}

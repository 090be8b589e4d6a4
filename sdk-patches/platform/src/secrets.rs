//! What the first process makes or fetches before the program starts, and hands to its children.

use crate::{Host, saved_fields, shown};
use alloc::vec::Vec;
use ratel_abi::manifest::{KeyServer, Manifest};
use ratel_abi::messages::{decode, encode};
use ratel_abi::ocall::FetchKeys;
use ratel_secrets::exchange::{Reply, Request};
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
    pub(crate) fn obtain(host: &'static Host, manifest: &Manifest) -> Self {
        let (tls_key, tls_certificate) =
            if manifest.has_tls_identity { tls_identity(host) } else { Default::default() };
        let provisioned = manifest.key_server.as_ref().map(|server| fetch(host, server));
        Self {
            run_key: host.random_key().into(),
            provisioned: provisioned.unwrap_or_default().into(),
            tls_key: tls_key.into(),
            tls_certificate,
        }
    }

    /// A key that only the processes of this run know.
    pub fn run_key(&self, purpose: &[u8]) -> Zeroizing<[u8; 32]> {
        Zeroizing::new(blake3::keyed_hash(&self.run_key, purpose).into())
    }
}

fn quote(host: &Host, data: &[u8]) -> Vec<u8> {
    host.quote(data).unwrap_or_else(|_| {
        host.abort(format_args!("the manifest's `ra_tls` or `key_server` needs a quote"))
    })
}

fn tls_identity(host: &Host) -> (Vec<u8>, Vec<u8>) {
    let key = new_key(|| host.random_key());
    let quote = quote(host, &certificate::report_data(&key));
    (certificate::key_file(&key), certificate::certificate_file(&key, Some(&quote)))
}

fn fetch(host: &Host, server: &KeyServer) -> Vec<Vec<u8>> {
    let own = new_key(|| host.random_key());
    let mut request = Request::new(&own, &server.public_key, &server.names);
    request.quote = quote(host, &request.report_data());
    let Ok(reply) = host.fetch_bytes(FetchKeys { length: host.put(&encode(&request)) }) else {
        host.abort(format_args!("the program cannot start without its keys"))
    };
    match decode(&reply) {
        Some(Reply::Refused(why)) => host.abort(format_args!(
            "the key server refused: {}\nhelp: mend the server's file; `ratel measure IMAGE` prints this image's identity",
            shown(why.as_bytes())
        )),
        reply => reply.and_then(|reply| request.keys_from(&own, reply)).unwrap_or_else(|| {
            host.abort(format_args!(
                "the keys are not from the server whose certificate the manifest pins\n\
                 help: check the address, or sign again with that server's certificate"
            ))
        }),
    }
}

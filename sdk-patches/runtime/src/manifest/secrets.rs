//! What the first process makes or fetches before the program starts, and hands to its children.

use crate::files::hidden::HiddenFile;
use crate::host::{self, Area, shown};
use crate::{attestation, random};
use alloc::{vec, vec::Vec};
use ratel_abi::manifest::KeyServer;
use ratel_abi::messages::{decode, encode};
use ratel_abi::ocall::{Op, area};
use ratel_secrets::exchange::{Reply, Request};
use ratel_secrets::{certificate, new_key};
use serde::{Deserialize, Serialize};
use spin::Once;

#[derive(Serialize, Deserialize)]
pub struct Secrets {
    run_key: [u8; 32],
    /// In the order of the manifest's names.
    provisioned: Vec<Vec<u8>>,
    pub tls_key: Vec<u8>,
    pub tls_certificate: Vec<u8>,
    /// A file that all of the run's processes have. See [`super::signals::announce`].
    pub notices: HiddenFile,
}

static SECRETS: Once<Secrets> = Once::new();

/// `None` without a manifest.
pub fn all() -> Option<&'static Secrets> {
    SECRETS.get()
}

pub fn get() -> &'static Secrets {
    all().expect("they are there before the program starts")
}

pub fn inherit(secrets: Option<Secrets>) {
    secrets.map(|secrets| SECRETS.call_once(|| secrets));
}

/// A key that only the processes of this run know.
pub fn run_key(purpose: &[u8]) -> [u8; 32] {
    blake3::keyed_hash(&get().run_key, purpose).into()
}

pub fn provisioned(name: &str) -> &'static [u8] {
    let mut names = super::get().key_server.iter().flat_map(|server| &server.names);
    &get().provisioned[names.position(|known| known == name).expect("the signer has listed it")]
}

pub(super) fn obtain() {
    let manifest = super::get();
    let notices = HiddenFile::in_memory().unwrap_or_else(|errno| {
        host::abort(format_args!("cannot make a file in memory: {errno}\nhelp: raise `ulimit -n`"))
    });
    let (tls_key, tls_certificate) =
        manifest.has_tls_identity.then(tls_identity).unwrap_or_default();
    let provisioned = manifest.key_server.as_ref().map(fetch).unwrap_or_default();
    let run_key = random::key();
    inherit(Some(Secrets { run_key, provisioned, tls_key, tls_certificate, notices }));
}

fn quote(data: &[u8]) -> Vec<u8> {
    attestation::quote(data).unwrap_or_else(|_| {
        host::abort(format_args!("the manifest's `ra_tls` or `key_server` needs a quote"))
    })
}

fn tls_identity() -> (Vec<u8>, Vec<u8>) {
    let key = new_key(random::key);
    let quote = quote(&certificate::report_data(&key));
    (certificate::key_file(&key), certificate::certificate_file(&key, Some(&quote)))
}

fn fetch(server: &KeyServer) -> Vec<Vec<u8>> {
    let own = new_key(random::key);
    let mut request = Request::new(&own, &server.public_key, &server.names);
    request.quote = quote(&request.report_data());
    let bytes = encode(&request);
    Area::current().put(area::SERVICE, &bytes);
    let Ok(length) = host::try_request(Op::FetchKeys, &[bytes.len() as u64]) else {
        host::abort(format_args!("the program cannot start without its keys"))
    };
    let mut reply = vec![0; length.min(area::SERVICE_SIZE) as usize];
    Area::current().get(area::SERVICE, &mut reply);
    match decode(&reply) {
        Some(Reply::Refused(why)) => host::abort(format_args!(
            "the key server refused: {}\nhelp: compare its configuration with `ratel measure IMAGE`",
            shown(why.as_bytes())
        )),
        reply => reply.and_then(|reply| request.keys_from(&own, reply)).unwrap_or_else(|| {
            host::abort(format_args!(
                "the keys are not from the server whose certificate the manifest pins\n\
                 help: check the address, or sign again with that server's certificate"
            ))
        }),
    }
}

//! The options on keys: those from a key server, and that of RA-TLS.

use super::Options;
use crate::config::manifest::schema::{KeyName, Schema};
use crate::config::public_key;
use crate::keys::certificate;
use crate::util::failure::Failure;
use std::path::Path;

/// `PATH` or `PATH=KEY`
#[derive(Clone)]
pub struct Encrypted {
    pub path: String,
    pub key: Option<String>,
}

impl Encrypted {
    /// A directory that is there keeps an `=` in its name.
    pub fn parse(text: &str) -> Result<Self, String> {
        match text
            .rsplit_once('=')
            .filter(|(_, key)| !key.contains('/') && !Path::new(text).is_dir())
        {
            Some(("", _)) => Err("the directory is missing before the `=`".into()),
            Some((path, key)) => {
                Ok(Self { path: super::path(path)?, key: Some(KeyName::check(key)?) })
            }
            None => Ok(Self { path: super::path(text)?, key: None }),
        }
    }

    pub fn provisioned_key(&self) -> Option<&str> {
        self.key.as_deref().filter(|name| !KeyName::is_sealing(name))
    }
}

/// Comes before the run, which may be long.
pub fn check(options: &Options, earlier: Option<&Schema>) -> Result<(), Failure> {
    options.core_key.as_deref().map(public_key::read).transpose()?;
    options.key_server_certificate.as_deref().map(certificate::server_key).transpose()?;
    if !options.ra_tls_name.is_empty()
        && options.ra_tls.is_none()
        && earlier.is_none_or(|it| it.ra_tls.is_none())
    {
        return Err(Failure::new(
            "--ra-tls-name is for the certificate of RA-TLS",
            "add --ra-tls DIR",
        ));
    }
    let has_server = earlier.is_some_and(|it| it.key_server.is_some());
    let given = [!options.key_server.is_empty(), options.key_server_certificate.is_some()];
    let (what, help) = match options.encrypt.iter().find_map(Encrypted::provisioned_key) {
        _ if has_server
            || given == [true; 2]
                && options.encrypt.iter().any(|it| it.provisioned_key().is_some()) =>
        {
            return Ok(());
        }
        None if given == [false; 2] => return Ok(()),
        None => (
            "nothing needs a key from this server".into(),
            "name the key of a directory, as in --encrypt data=KEY",
        ),
        Some(key) => (
            format!("the key {key:?} must come from a key server"),
            "give both --key-server and --key-server-certificate; or if the `=` is part of the directory's name, end that with a slash",
        ),
    };
    Err(Failure::new(what, help))
}

/// From the end of a directory's path. It is none of those that are `taken`.
pub fn volume_name(path: &str, taken: &[String]) -> String {
    let last = path.rsplit('/').find(|it| !it.is_empty()).map(|it| it.trim_start_matches('.'));
    let stem = last.filter(|it| KeyName::check(&format!("{it}-99")).is_ok()).unwrap_or("volume");
    let mut candidates = (1..).map(|it| if it == 1 { stem.into() } else { format!("{stem}-{it}") });
    candidates.find(|it| !taken.contains(it)).expect("they never end")
}

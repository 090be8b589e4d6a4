//! The server's log: a line for each decision, as text or in JSON.

use crate::attestation::quote::Quote;
use crate::util::failure::say;
use serde::Serialize;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::SystemTime;

/// As a genuine quote has it.
#[derive(Clone, Serialize)]
pub struct Enclave {
    mrenclave: String,
    mrsigner: String,
    product_id: u16,
    security_version: u16,
}

impl Enclave {
    pub fn of(Quote { enclave, .. }: &Quote) -> Self {
        let [mrenclave, mrsigner] = [enclave.mr_enclave, enclave.mr_signer].map(hex::encode);
        Self {
            mrenclave,
            mrsigner,
            product_id: enclave.isv_prod_id,
            security_version: enclave.isv_svn,
        }
    }
}

#[derive(Default, Serialize)]
pub struct Verdict {
    pub verdict: &'static str,
    pub keys: Vec<String>,
    pub enclave: Option<Enclave>,
    pub volume: Option<String>,
    pub epoch: Option<u64>,
    pub reason: Option<String>,
}

impl Verdict {
    fn text(&self) -> String {
        let Self { verdict, keys, enclave, volume, epoch, reason } = self;
        let volume = volume.as_deref().unwrap_or_default();
        match (reason, epoch, enclave) {
            (Some(reason), ..) => format!("{verdict}: {reason}"),
            (_, Some(epoch), _) => format!("began epoch {epoch} of the volume {volume}"),
            (_, _, Some(Enclave { mrenclave, security_version, .. })) => {
                format!("{verdict} {keys:?} to MRENCLAVE {mrenclave}, version {security_version}")
            }
            _ => verdict.to_string(),
        }
    }

    pub fn log(&self, peer: SocketAddr, as_json: bool) {
        if !as_json {
            return say(format_args!("{peer}: {}", self.text()));
        }
        let mut line = serde_json::json!(self);
        line["time"] = humantime::format_rfc3339_millis(SystemTime::now()).to_string().into();
        (line["version"], line["peer"]) = (1.into(), peer.to_string().into());
        // A broken log is no reason to stop every run.
        let _ = writeln!(io::stdout(), "{line}");
    }
}

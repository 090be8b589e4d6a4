//! What the host can still read or change, under a manifest.

use super::schema::{Entries, Schema};
use crate::config::enclave_options::SharedMemory;
use crate::config::settings_file::quoted;

pub const PUBLIC_MEMORY: &str = "all that the program keeps in shared mappings, System V segments \
    and memfd files";

pub fn list(schema: &Schema) -> Vec<String> {
    let paths = |lines: &Entries| {
        Vec::from_iter(lines.iter().map(|line| quoted(&line.get_ref().0.path))).join(", ")
    };
    let variables = Vec::from_iter(schema.host_environment.iter().map(|name| quoted(&name.0)));
    let signals = Vec::from_iter(schema.signals.iter().map(|signal| signal.0.name()));
    let ipc = Vec::from_iter(schema.host_ipc.iter().map(|it| it.0.name.replace('_', " ")));
    let is_on = |line: &Option<toml::Spanned<super::schema::Switch>>| {
        line.as_ref().is_some_and(|line| line.get_ref().path("").is_some())
    };
    let is_public =
        schema.shared_memory.as_ref().is_some_and(|mode| mode.0 == SharedMemory::Public);
    let all = [
        (
            schema.debug,
            "read and change all of the enclave's memory, since it is a debug one".into(),
        ),
        (
            true,
            "read and change standard input and output, and the sockets that lead out of the run but for channels"
                .into(),
        ),
        (
            schema.encrypt_pipes == Some(false),
            "read and change the pipes and sockets between the program's processes".into(),
        ),
        (!ipc.is_empty(), format!("read and change the program's {}", ipc.join(", "))),
        (
            !schema.plain.is_empty(),
            format!("read and change the plain files: {}", paths(&schema.plain)),
        ),
        (schema.run_plain_code, "run code of its own in the enclave, through a plain file".into()),
        (is_public, format!("read and change {PUBLIC_MEMORY}")),
        (
            is_public || !schema.plain.is_empty(),
            "on CPUs with INTEL-SA-00615 or -00657, learn stale data through the program's own \
             loads and stores to shared mappings"
                .into(),
        ),
        (!schema.aex_notify, "single-step the enclave, since `aex_notify` is off".into()),
        (schema.host_arguments, "add arguments".into()),
        (!variables.is_empty(), format!("set the variables {}", variables.join(", "))),
        (!signals.is_empty(), format!("send {}", signals.join(", "))),
        (is_on(&schema.resolv_conf), "choose the name servers".into()),
        (is_on(&schema.hosts), "choose the addresses in /etc/hosts".into()),
        (schema.hostname, "choose the host name".into()),
        (
            !schema.encrypted.is_empty(),
            format!(
                "put back an older copy of the whole of {} between runs, or an empty one",
                paths(&schema.encrypted)
            ),
        ),
        (
            true,
            "read the image and the trusted files, and see which parts of files are used".into(),
        ),
        (
            schema.explain_denials.unwrap_or(schema.debug),
            "see the paths that the program is denied".into(),
        ),
        (true, "lie about the time, the CPUs and the memory, and stop the program".into()),
    ];
    all.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect()
}

//! What the host can still read or change, under a manifest.

use super::schema::{Entries, Entry, Schema};
use crate::config::enclave_options::SharedMemory;
use crate::config::settings_file::quoted;
use humantime::format_duration;
use ratel_abi::manifest::VolumeRules;
use serde_json::{Value, json};

pub const PUBLIC_MEMORY: &str = "all that the program keeps in shared mappings, System V segments \
    and memfd files";

fn encrypted(schema: &Schema) -> impl Iterator<Item = &Entry> {
    schema.encrypted.iter().map(|line| &line.get_ref().0)
}

/// For each encrypted directory, whether the host can roll it back: for people, and in JSON.
pub fn rollback(schema: &Schema) -> Vec<(String, Value)> {
    let describe = |Entry { path, key, volume, rollback_window, .. }: &Entry| {
        let volume =
            key.as_ref().zip(volume.as_ref()).map(|(key, name)| format!("{}/{}", key.0, name.0));
        let window = rollback_window.as_ref().map(|it| it.0.0);
        let (word, text) = match (&volume, window) {
            (None, _) => ("possible", "can be rolled back".into()),
            (Some(name), None) => {
                ("stopped", format!("cannot be rolled back: it is the volume {name}"))
            }
            (Some(name), Some(time)) => (
                "window",
                format!("can be rolled back by {}: it is the volume {name}", format_duration(time)),
            ),
        };
        let window = window.map(|it| it.as_secs_f64());
        let fields = json!({ "path": &path[..], "volume": volume, "rollback": word, "window_seconds": window });
        (format!("{} {text}", quoted(path)), fields)
    };
    encrypted(schema).map(describe).collect()
}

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
    let unnamed = Vec::from_iter(
        encrypted(schema).filter(|it| it.volume.is_none()).map(|it| quoted(&it.path)),
    );
    let windows = Vec::from_iter(encrypted(schema).filter_map(|it| {
        Some(format!(
            "{} of the last {}",
            quoted(&it.path),
            format_duration(it.rollback_window.as_ref()?.0.0)
        ))
    }));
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
            !unnamed.is_empty(),
            format!(
                "put back an older copy of the whole of {} between runs, or an empty one",
                unnamed.join(", ")
            ),
        ),
        (
            !windows.is_empty(),
            format!(
                "undo synced changes to {}, by its own clock, and at most {} commits",
                windows.join(", "),
                VolumeRules::LONGEST_WINDOW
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

//! All of a manifest but its files.

use super::files::{self, Tree};
use super::{Draft, Keys};
use crate::config::settings_file::{list, quoted};
use crate::util::whole_files;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or a table with `value` or `passthrough`")]
enum Variable {
    Text(String),
    Fixed { value: String },
    Passed { passthrough: bool },
}

/// The keys that start so, whether Ratel is weaker without them, and why it has no such key.
#[rustfmt::skip]
const REASONS: [(&[&str], bool, &str); 13] = [
    (&["sys.disallow_subprocesses"], true, "the program may start processes; to forbid that, give the manifest a `policy` that denies `fork`"),
    (&["sgx.cpu_features"], true, "the host chooses which of the CPU's features the enclave gets"),
    (&["sgx.seal_key"], true, "sealing keys have the masks of Intel's SDK, whatever these were"),
    (&["sys.debug__mock_syscalls"], true, "the program can make these calls; a `policy` can deny them"),
    (&["sys.allowed_ioctls", "sys.ioctl_structs"], false, "Ratel passes on only the requests that it knows"),
    (&["loader.insecure__use_host_env"], false, "list each variable that the host may set in `host_environment`"),
    (&["sgx.file_check_policy"], false, "only the listed files open; `ratel init -- PROGRAM ARGS` finds the others"),
    (&["fs.insecure__keys"], false, "the host could read a key in a manifest, so use a key server"),
    (&["sgx.enclave_size", "sgx.edmm_enable", "sgx.preheat_enclave"], false, "the enclave grows as it needs to; for a CPU without SGX2, write `sgx = 1` and a `size`"),
    (&["loader.log_", "sgx.enable_stats", "sgx.profile", "sgx.vtune_profile"], false, "use --strace, --stats or `ratel profile` with a debug image"),
    (&["sgx.remote_attestation", "sgx.ra_client_"], false, "DCAP attestation is always on, and there is no EPID"),
    (&["sgx.max_threads", "sgx.thread_num", "sgx.insecure__rpc_thread_num"], false, "threads need no setting"),
    (
        &["loader.entrypoint", "loader.insecure__disable_aslr", "libos.check_invalid_pointers", "sys.stack", "sys.brk", "sys.fds",
            "sys.insecure__allow_eventfd", "sys.experimental__enable_flock", "sgx.use_exinfo", "sgx.insecure__allow_memfaults", "sgx.nonpie_binary"],
        false, "this works as on Linux, with no setting",
    ),
];

/// Of a file from `gramine-argv-serializer`.
fn strings_in(keys: &mut Keys, key: &str) -> Result<Option<Vec<String>>, String> {
    let Some(uri) = keys.take::<String>(key)? else { return Ok(None) };
    let bytes = whole_files::read(&files::host_path(&uri)?, key).map_err(|it| it.message)?;
    let text =
        String::from_utf8(bytes).map_err(|_| format!("the file of `{key}` is not in UTF-8"))?;
    Ok(Some(text.split_terminator('\0').map(String::from).collect()))
}

/// Gives the program's path on the host.
pub fn command(keys: &mut Keys, tree: &Tree, draft: &mut Draft) -> Result<PathBuf, String> {
    let entrypoint: String =
        keys.take("libos.entrypoint")?.ok_or("it has no `libos.entrypoint`")?;
    let directory = Path::new("/").join(keys.take::<String>("fs.start_dir")?.unwrap_or_default());
    let inside = files::tidy(&directory.join(&entrypoint));
    let on_host = tree.on_host(&inside);
    let program = if on_host.is_absolute() && inside != on_host && !tree.is_trusted(&on_host) {
        &on_host
    } else {
        &inside
    };
    draft.set("program", quoted(&program.to_string_lossy()));
    let words =
        keys.take("loader.argv")?.or(strings_in(keys, "loader.argv_src_file")?).unwrap_or_default();
    if let Some((name, arguments)) = words.split_first() {
        draft.lines.push(list("arguments", arguments));
        if Path::new(name).file_name() != inside.file_name() {
            draft.leave_out(
                &format!("the name {name:?} in `loader.argv`"),
                "the program is started by its own path",
            );
        }
    }
    keys.is_on("loader.insecure__use_cmdline_argv")?.then(|| draft.set("host_arguments", true));
    draft.set("directory", quoted(&files::tidy(&directory).to_string_lossy()));
    environment(keys, tree, draft).map(|()| on_host)
}

fn environment(keys: &mut Keys, tree: &Tree, draft: &mut Draft) -> Result<(), String> {
    let from_file = strings_in(keys, "loader.env_src_file")?.unwrap_or_default();
    let mut all = BTreeMap::from_iter(
        from_file
            .iter()
            .filter_map(|it| it.split_once('='))
            .map(|(name, it)| (name.to_owned(), Variable::Text(it.into()))),
    );
    all.extend(keys.take::<BTreeMap<_, _>>("loader.env")?.unwrap_or_default());
    let mut passed = Vec::new();
    for (name, variable) in all {
        let mut value = match variable {
            _ if name.starts_with("SECRET_PROVISION_") => {
                draft.leave_out(
                    &format!("`loader.env.{name}`"),
                    "keys come from a key server, with --key-server",
                );
                continue;
            }
            Variable::Text(value) | Variable::Fixed { value } => value,
            Variable::Passed { passthrough } => {
                passed.extend(passthrough.then_some(name));
                continue;
            }
        };
        if name == "LD_LIBRARY_PATH" || name == "LD_PRELOAD" {
            let is_attesting =
                |it: &&str| ["libsecret_prov", "libra_tls"].iter().any(|part| it.contains(part));
            let parts =
                Vec::from_iter(value.split([':', ' ']).filter(|it| !tree.is_runtime(it.as_ref())));
            parts.iter().copied().filter(is_attesting).for_each(|it| {
                draft.leave_out(&format!("{it} in `{name}`"), "use a key server, or `ra_tls`")
            });
            value = Vec::from_iter(parts.into_iter().filter(|it| !is_attesting(it))).join(":");
        }
        let is_bare = name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
        draft.set(
            &format!("environment.{}", if is_bare { name } else { quoted(&name) }),
            quoted(&value),
        );
    }
    draft.lines.extend((!passed.is_empty()).then(|| list("host_environment", passed)));
    Ok(())
}

/// Says whether the host supplies the name servers.
pub fn others(keys: &mut Keys, draft: &mut Draft) -> Result<bool, String> {
    let ids = [keys.take::<u32>("loader.uid")?, keys.take("loader.gid")?];
    (ids != [None; 2])
        .then(|| draft.set("user", format!("\"{}:{}\"", ids[0].unwrap_or(0), ids[1].unwrap_or(0))));
    keys.is_on("sys.enable_sigterm_injection")?.then(|| draft.set("signals", "[\"SIGTERM\"]"));
    let has_resolver = keys.is_on("sys.enable_extra_runtime_domain_names_conf")?;
    ["resolv_conf", "hostname"]
        .iter()
        .filter(|_| has_resolver)
        .for_each(|key| draft.set(key, true));
    keys.is_on("sgx.debug")?.then(|| draft.set("debug", true));
    draft.set("product_id", keys.take::<u16>("sgx.isvprodid")?.unwrap_or(0));
    draft.set("security_version", keys.take::<u16>("sgx.isvsvn")?.unwrap_or(0));
    draft.set("size", "\"1T\"");
    Ok(has_resolver)
}

pub fn name_the_rest(keys: Keys, draft: &mut Draft) {
    for (key, value) in keys.rest() {
        let asks_nothing = value.as_bool() == Some(false) || value.as_str() == Some("unspecified");
        match REASONS.iter().find(|(starts, ..)| starts.iter().any(|it| key.starts_with(it))) {
            Some((_, true, why)) if !asks_nothing => draft.warn(&format!("`{key}`"), why),
            Some((_, true, _)) => draft.leave_out(&format!("`{key}`"), "it asks for nothing"),
            Some((.., why)) => draft.leave_out(&format!("`{key}`"), why),
            None => draft.remarks.push(format!("warning: not carried over: `{key}`: Ratel does not know it, so check that it protects nothing")),
        }
    }
}

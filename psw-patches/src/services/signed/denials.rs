//! Tells the user of a path that the manifest denies, and of the line that would allow it.

use crate::services::RunConfig;
use ratel_abi::ocall::denial;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// What changes from machine to machine, or from moment to moment, cannot be hashed.
const KERNELS_OWN: [&str; 3] = ["/proc", "/sys", "/dev"];

/// Says whether the denial makes a difference: whether there is such a file, or one would have been
/// made. `relative` is the path from the first working directory, if it lies under that.
pub fn explain(host: &RunConfig, path: &[u8], relative: Option<&[u8]>, kind: u64) -> bool {
    let as_path = |bytes| Path::new(OsStr::from_bytes(bytes));
    let (path, relative, op) = (as_path(path), relative.map(as_path), kind & !denial::QUIET);
    // Python tries to keep bytecode beside every module, and does as well without.
    if path.iter().any(|name| name == "__pycache__") {
        return false;
    }
    let matters = |on_host: &Path| match op {
        denial::CREATE => on_host.parent().is_some_and(Path::is_dir),
        _ => on_host.exists(),
    };
    let base = &host.image_settings.base_directory;
    let entry = relative.filter(|it| matters(&base.join(it)) || !matters(path)).unwrap_or(path);
    let on_host = base.join(entry);
    if kind & denial::QUIET == 0 {
        let can_be_hashed = (on_host.is_file() || on_host.is_dir())
            && !KERNELS_OWN.iter().any(|root| path.starts_with(root));
        let (verb, key, note) = match op {
            denial::READ => ("reading", if can_be_hashed { "trusted" } else { "plain" }, ""),
            _ => (
                "writing",
                "plain",
                "\nhelp: or, to keep it secret, list its directory in `encrypted`",
            ),
        };
        // A string of JSON is one of TOML too.
        let entry = serde_json::Value::from(entry.to_string_lossy());
        host.hidden.say(&format!(
            "the manifest denies {verb} {}\nhelp: this line would allow it: {key} = [{entry}]{note}",
            path.to_string_lossy().escape_debug()
        ));
    }
    matters(&on_host)
}

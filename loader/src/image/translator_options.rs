//! DynamoRIO's option string.

use crate::config::profiler_flags::{ProfilerFlags, can_be_quoted};
use crate::config::size::{GIB, KIB};
use crate::image::clients::Clients;
use crate::image::layout::Layout;
use crate::util::failure::Failure;
use ratel_abi::config::MONITORS_PATH;
use std::ffi::OsStr;
use std::path::Path;

/// DynamoRIO's MAX_OPTIONS_STRING, which counts the NUL.
pub const MAX_LENGTH: usize = 2048;

/// DynamoRIO cuts a path at MAXIMUM_PATH, 512 bytes. This leaves half for the names that it adds.
const MAX_LOG_DIRECTORY_LENGTH: usize = 256;

/// Each start clears a bitmap of DynamoRIO's heap. This much holds the most threads that can be.
const MOST_RESERVED: u64 = 2 * GIB;

/// Returns the string with its NUL.
pub fn compose(
    layout: &Layout,
    monitor_arguments: &str,
    clients: &Clients,
    profiler: &ProfilerFlags,
    log_directory: Option<&Path>,
) -> Result<Vec<u8>, Failure> {
    // The monitors are first, so their events run last.
    let mut libraries = format!("{MONITORS_PATH};0;{monitor_arguments}");
    let mut arguments_length = 0;
    for (library, id) in clients.0.iter().zip(1..) {
        let arguments: Vec<_> =
            library.arguments.iter().map(|word| client_argument(word)).collect();
        libraries += &format!(";{};{id:x};{}", library.path, arguments.join(" "));
        arguments_length += arguments.concat().len();
    }
    let (mut code_size, mut heap_size) = (layout.config.code_cache.size(), layout.vmheap_size);
    let mut for_runs = None;
    // Other clients expect DynamoRIO's own blocks, and may ask for traces.
    if clients.0.is_empty() && !profiler.studies_blocks_or_traces() {
        // Each thread takes some of DynamoRIO's own part.
        let (own_code, heap) = (code_size / 4, heap_size / 4);
        let sizes = format!(
            "-run_code_size {}K -run_heap_size {}K",
            (code_size - own_code) / KIB,
            heap / KIB
        );
        for_runs = Some(format!("{} {sizes}", ratel_dynamorio::RUN_OPTIONS));
        (code_size, heap_size) = (own_code, (heap_size - heap).min(MOST_RESERVED));
    }
    let mut options = vec![
        // First, because it overwrites other options.
        "-code_api".to_owned(),
        ratel_dynamorio::BASE_OPTIONS.to_owned(),
        format!("-client_lib \"{libraries}\""),
        format!("-vm_base {:#x}", layout.config.code_cache.start),
        format!("-vm_size {}K", code_size / KIB),
        format!("-vmheap_size {}K", heap_size / KIB),
    ];
    options.extend(for_runs);
    options.extend(profiler.options());
    options.extend(log_directory.map(log_directory_option).transpose()?);

    let text = options.join(" ") + "\0";
    if text.len() > MAX_LENGTH && arguments_length > text.len() - MAX_LENGTH {
        return Err(Failure::new(
            format_args!(
                "the --client-args are {} bytes too long for DynamoRIO",
                text.len() - MAX_LENGTH
            ),
            "give shorter ones, or have the client read a file in the --output directory",
        ));
    }
    if text.len() > MAX_LENGTH {
        return Err(Failure::new(
            format_args!(
                "the profiler flags are {} bytes too long for DynamoRIO",
                text.len() - MAX_LENGTH
            ),
            "give fewer or shorter ones",
        ));
    }
    Ok(text.into_bytes())
}

/// One quoted word, whatever it holds. A patch has DynamoRIO undo the escapes.
fn client_argument(argument: &OsStr) -> String {
    let escaped = argument.as_encoded_bytes().iter().map(|byte| match byte {
        b' '..=b'~' if !b"%;\"'`".contains(byte) => char::from(*byte).to_string(),
        _ => format!("%{byte:02x}"),
    });
    format!("'{}'", escaped.collect::<String>())
}

fn log_directory_option(directory: &Path) -> Result<String, Failure> {
    match directory.to_str() {
        Some(path) if can_be_quoted(path) && path.len() <= MAX_LOG_DIRECTORY_LENGTH => {
            Ok(format!("-logdir \"{path}\""))
        }
        _ => Err(Failure::new(
            format_args!("DynamoRIO cannot write its logs to {directory:?}"),
            format_args!(
                "give -logdir a directory whose full path has at most {MAX_LOG_DIRECTORY_LENGTH} \
                 bytes of UTF-8, without double quotes or control characters"
            ),
        )),
    }
}

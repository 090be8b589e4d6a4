//! `ratel policy learn`.

use super::generate::Generator;
use crate::commands::watching;
use crate::config::policy_file;
use crate::image::image_file;
use crate::util::failure::{Failure, say};
use crate::util::whole_files::{self, cannot_write};
use clap::Args;
use ratel_driver::Backend;
use std::ffi::OsString;
use std::path::PathBuf;

pub const USUAL_NAME: &str = "ratel-policy.toml";

#[derive(Args)]
pub struct Options {
    /// Where the policy goes
    #[arg(short, long, value_name = "FILE", default_value = USUAL_NAME)]
    output: PathBuf,
    /// Replace that file if it exists
    #[arg(long)]
    force: bool,
    /// Keep the watched run, and the new policy, within this one
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The handler for that policy's `trap` and `notify`
    #[arg(long, value_name = "SOCKET", requires = "policy")]
    handler: Option<PathBuf>,
    /// Hardware or the simulator, for the watched run [default: hardware if present]
    #[arg(long, env = "RATEL_BACKEND", hide_env_values = true, value_name = "sgx|sim")]
    backend: Option<Backend>,
    /// The program, which is looked up in PATH, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    arguments: Vec<OsString>,
}

pub fn run(options: &Options) -> Result<u8, Failure> {
    let output = &options.output;
    whole_files::check_output(output, options.force)?;
    let outer =
        options.policy.as_deref().map(policy_file::read_for_host).transpose()?.unwrap_or_default();
    if outer.policy.asks_for_evidence() {
        return Err(Failure::new(
            "a watched run gives no evidence",
            "learn within a policy without [audit] and [receipts], and add them afterwards",
        ));
    } else if image_file::is_at(options.arguments[0].as_ref()) {
        return Err(Failure::new(
            format_args!("{:?} is an image", options.arguments[0]),
            "name the program itself",
        ));
    }
    let given = [
        ("--policy", options.policy.clone().map(OsString::from)),
        ("--handler", options.handler.clone().map(OsString::from)),
        ("--backend", options.backend.map(|backend| backend.to_string().into())),
    ];
    let given =
        given.into_iter().filter_map(|(option, value)| Some([option.into(), value?])).flatten();
    let watched = watching::watch(&Vec::from_iter(
        given.chain(["--learn".into(), "--".into()]).chain(options.arguments.clone()),
    ))?;
    let status = watched.status;
    if !watched.has_started() {
        return Err(
            Failure::plain("the program did not start, so there is no policy").with_status(status)
        );
    }
    let text = Generator::of(&watched, outer).text();
    whole_files::replace(output, text.as_bytes()).map_err(|error| {
        // The run may have been long.
        say(&text);
        cannot_write(output)(error)
    })?;
    let has_failed = status != 0 && !watched.was_interrupted;
    if has_failed {
        say(format_args!(
            "warning: the program ended with status {status}, so the policy may lack what it needs"
        ));
    }
    say(format_args!("wrote {0}. Read it, and then use: ratel run --policy {0}", output.display()));
    Ok(if has_failed { status } else { 0 })
}

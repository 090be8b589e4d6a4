//! `ratel init`: runs a program with no manifest, and writes or updates the one that allows that run.
//!
//! A [`plan`] says what to run. The [`history`] of that run gives the entries for its [`changes`] and
//! its [`reads`]. They go into the [`document`] with the paths that the [`placement`] gives them.

mod after_kill;
mod changes;
mod container;
mod contents;
mod document;
mod draft;
mod entry;
mod from_gramine;
mod history;
mod keys;
mod names;
mod placement;
mod plan;
mod reads;
mod scratch_dirs;
pub mod secrets;
mod warnings;

use crate::commands::watching;
use crate::config::enclave_options::EnclaveOptions;
use crate::config::manifest::exposure;
use crate::config::manifest::schema::{Addresses, Text, Variable};
use crate::config::tls_name::TlsName;
use crate::image::manifest::{self, Source};
use crate::util::failure::{Failure, say};
use crate::util::whole_files::{self, cannot_write};
use after_kill::AfterKill;
use changes::Changes;
use clap::Args;
use contents::Contents;
use draft::Findings;
use history::History;
use placement::Placement;
use plan::Plan;
use ratel_driver::Backend;
use reads::Reads;
use scratch_dirs::ScratchDirs;
use std::env;
use std::path::{Path, PathBuf};

#[derive(Args)]
pub struct Options {
    /// The manifest to write, or to update
    #[arg(short, long, value_name = "FILE", default_value = manifest::USUAL_NAME)]
    output: PathBuf,
    /// Replace that file if it cannot be updated, and drop trusted paths that are gone
    #[arg(long)]
    force: bool,
    /// Give the program this folder as its whole file system. The other paths then lie in it
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Watch this container image, and pin it: an OCI layout, an archive, or a name in a registry
    #[arg(long, value_name = "SOURCE", conflicts_with = "root", value_parser = path)]
    container: Option<String>,
    /// For --container: a program in place of its ENTRYPOINT and CMD
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<String>,
    /// Convert this manifest of Gramine's, or its template, and run nothing
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["container", "entrypoint", "root", "arguments", "encrypt", "plain", "trust", "env", "pass_env", "ra_tls", "run_plain_code"])]
    from_gramine: Option<PathBuf>,
    /// A variable of that template
    #[arg(short = 'D', value_name = "NAME=VALUE", requires = "from_gramine")]
    define: Vec<String>,
    /// A directory whose files the host must not read or change. With a key of the key server's, it cannot roll them back either
    #[arg(long, value_name = "PATH[=KEY]", value_parser = keys::Encrypted::parse)]
    encrypt: Vec<keys::Encrypted>,
    /// The addresses of that server, which are tried in turn
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', value_parser = Addresses::check)]
    key_server: Vec<String>,
    /// The certificate that `ratel keyserver --new` wrote
    #[arg(long, value_name = "FILE")]
    key_server_certificate: Option<PathBuf>,
    /// The public key to encrypt cores to, as from `ratel crypt keygen --pair`
    #[arg(long, value_name = "FILE")]
    core_key: Option<PathBuf>,
    /// A file or directory to leave to the host, though the run only reads it
    #[arg(long, value_name = "PATH", value_parser = path)]
    plain: Vec<String>,
    /// A file or directory to trust, though the run does not read it, or it looks like a secret
    #[arg(long, value_name = "PATH", value_parser = path)]
    trust: Vec<String>,
    /// Let the program run plain files, and so let the host run its own code in the enclave
    #[arg(long)]
    run_plain_code: bool,
    /// A variable to fix in the manifest. With a name alone, its present value is copied
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = setting)]
    env: Vec<(String, String)>,
    /// A variable that the host may set. Its value is not copied
    #[arg(long, value_name = "NAME", value_parser = name)]
    pass_env: Vec<String>,
    /// Where the program is to find key.pem and certificate.pem for RA-TLS
    #[arg(long, value_name = "DIR", value_parser = path)]
    ra_tls: Option<String>,
    /// A name or an address for that certificate [default: localhost, 127.0.0.1 and ::1]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    ra_tls_name: Vec<TlsName>,
    /// Hardware or the simulator, for the watched run [default: hardware if present]
    #[arg(long, env = "RATEL_BACKEND", hide_env_values = true, value_name = "sgx|sim")]
    backend: Option<Backend>,
    #[command(flatten)]
    choices: EnclaveOptions,
    /// The program, which is looked up in PATH, and its arguments [default: the manifest's]
    #[arg(trailing_var_arg = true, value_name = "PROGRAM")]
    arguments: Vec<String>,
}

impl Options {
    fn encrypted_paths(&self) -> Vec<String> {
        self.encrypt.iter().map(|it| it.path.clone()).collect()
    }
}

fn path(text: &str) -> Result<String, &'static str> {
    <Text>::try_from(text.to_owned()).map(|_| text.into())
}

fn name(text: &str) -> Result<String, &'static str> {
    Variable::try_from(text.to_owned()).map(|Variable(name)| name)
}

fn setting(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((text, value)) => Ok((name(text)?, value.into())),
        None => {
            Ok((name(text)?, env::var(text).map_err(|error| format!("{error}; give NAME=VALUE"))?))
        }
    }
}

pub fn run(options: &Options) -> Result<u8, Failure> {
    let output = &options.output;
    whole_files::check_output(output, true)?;
    if let Some(path) = &options.from_gramine {
        return from_gramine::run(path, options);
    }
    let plan = Plan::of(options)?;
    keys::check(options, plan.earlier.as_ref().map(|(source, _)| &source.schema))?;

    let scratch_dirs = ScratchDirs::set(&plan)?;
    let started = scratch_dirs.started;
    let encrypts = !plan.encrypted.paths.is_empty();
    let after_kill = encrypts.then(|| AfterKill::start(|| scratch_dirs.clear_after_kill()));
    let after_kill = after_kill.transpose().map(Option::flatten).map_err(watching::cannot_watch);
    let watched = after_kill.as_ref().map_err(Failure::clone).and_then(|after_kill| {
        let pipe = after_kill.iter().flat_map(|it| ["--watcher-pipe".into(), it.pipe().into()]);
        watching::watch(&Vec::from_iter(pipe.chain(plan.words_for_run())))
    });
    let history = watched.as_ref().ok().map(|watched| History::of(&watched.events, &plan, started));
    scratch_dirs.clear(history.as_ref());
    drop(after_kill);
    let (watched, history) = (watched?, history.unwrap_or_default());
    secrets::check_no_ciphertext(&history)?;
    if !watched.has_started() {
        return Err(Failure::plain("the program did not start, so there is no manifest")
            .with_status(watched.status));
    }

    let contents = Contents::of(&history, &plan);
    let changes = Changes::of(&history, &plan, &contents);
    let reads = Reads::of(&history, &plan, &changes);
    secrets::check_reads(&reads, &plan)?;
    let placement = Placement::choose(&plan, &history, &contents);
    let findings = Findings { history, changes, reads, placement, signals: watched.signals };
    let draft = draft::compose(&plan, &findings)?;
    whole_files::replace(output, draft.text.as_bytes()).map_err(|error| {
        // The run may have been long.
        say(&draft.text);
        cannot_write(output)(error)
    })?;

    warnings::all(&plan, &findings).into_iter().chain(draft.remarks).for_each(say);
    let has_failed = watched.status != 0 && !watched.was_interrupted;
    if has_failed {
        say(format_args!(
            "warning: the program ended with status {}, so the manifest may lack what it needs\n  \
             help: it had no variable but PATH and those of --env and --pass-env",
            watched.status
        ));
    }
    conclude(output, &Source::of_text(output, &draft.text)?, plan.earlier.is_some());
    Ok(if has_failed { watched.status } else { 0 })
}

fn conclude(output: &Path, source: &Source, is_update: bool) {
    let is_usual = output == Path::new(manifest::USUAL_NAME);
    let argument = if is_usual { "".into() } else { format!(" {}", output.display()) };
    let exposed =
        String::from_iter(exposure::list(&source.schema).iter().map(|it| format!("\n  {it}")));
    say(format_args!(
        "{} {}. Read it, and then run: ratel sign{argument} -o IMAGE\nThe host can still:{exposed}",
        if is_update { "updated" } else { "wrote" },
        output.display()
    ));
}

//! `ratel init`: runs a program with no manifest, and writes the one that would allow that run.

mod stage;
mod survey;
mod text;

use crate::choices::{Choices, SharedMemory};
use crate::failure::{Failure, say};
use crate::manifest::{self, USUAL_SEARCH_PATH, exposure, schema::Variable};
use crate::root::{Root, is_kernels_own};
use crate::whole_files::{self, cannot_write, folder_of};
use crate::{image_file, lookup, monitors, watching};
use clap::Args;
use ratel_driver::{Backend, SgxVersion};
use ratel_host::watch::Event;
use stage::Stage;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{env, io};
use survey::Survey;

#[derive(Args)]
pub struct Options {
    /// Where the manifest goes
    #[arg(short, long, value_name = "FILE", default_value = manifest::USUAL_NAME)]
    output: PathBuf,
    /// Replace that file if it exists
    #[arg(long)]
    force: bool,
    /// Give the program this folder as its whole file system. The other paths then lie in it
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// A directory whose files the host must not read or change
    #[arg(long, value_name = "PATH")]
    encrypt: Vec<String>,
    /// A file or directory to leave to the host, though the run only reads it
    #[arg(long, value_name = "PATH")]
    plain: Vec<String>,
    /// A variable to fix in the manifest. With a name alone, its present value is copied
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = setting)]
    env: Vec<(String, String)>,
    /// A variable that the host may set. Its value is not copied
    #[arg(long, value_name = "NAME", value_parser = name)]
    pass_env: Vec<String>,
    /// Where the program is to find key.pem and certificate.pem for RA-TLS
    #[arg(long, value_name = "DIR")]
    ra_tls: Option<String>,
    /// Hardware or the simulator, for the watched run [default: hardware if present]
    #[arg(long, env = "RATEL_BACKEND", hide_env_values = true, value_name = "sgx|sim")]
    backend: Option<Backend>,
    #[command(flatten)]
    choices: Choices,
    /// The program, which is looked up in PATH, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    arguments: Vec<String>,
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

impl Options {
    /// The watched run has no others, so that it does what the signed one will.
    fn environment(&self) -> BTreeMap<String, String> {
        [("PATH".into(), USUAL_SEARCH_PATH.into())].into_iter().chain(self.env.clone()).collect()
    }
}

pub fn run(options: &Options) -> Result<u8, Failure> {
    let output = &options.output;
    whole_files::check_output(output, options.force)?;
    let root = Root::open(options.root.as_deref())?;
    let directory = root.folder().map_or_else(env::current_dir, |_| Ok(root.directory().into()));
    let directory = directory.and_then(|path| match root.on_host(&path).to_str() {
        Some(_) => Ok(path),
        None => Err(io::Error::other("its path is not UTF-8")),
    });
    let directory = directory.map_err(|error| {
        Failure::new(format_args!("cannot use the working directory: {error}"), "go to another")
    })?;
    let program = program_for_manifest(options, &root)?;

    let stage = Stage::set(options, &root)?;
    let watched = watching::watch(&words_for_run(options, &program));
    stage.clear();
    let watched = watched?;
    let status = watched.status;
    if !watched.has_started() {
        return Err(Failure::plain("the program did not start, so there is no manifest")
            .with_status(status));
    }

    let survey = Survey::of(&seen_from(&root, watched.events), &directory, options, &root);
    let folder = folder_of(output).canonicalize().unwrap_or_default();
    let is_beside = folder == directory && root.folder().is_none();
    let root = root.folder().map(|top| top.strip_prefix(&folder).unwrap_or(top).into());
    let draft = text::Draft {
        options,
        program,
        root,
        directory,
        is_beside,
        survey,
        signals: watched.signals,
    };
    let text = draft.text();
    whole_files::replace(output, text.as_bytes()).map_err(|error| {
        // The run may have been long.
        say(&text);
        cannot_write(output)(error)
    })?;
    warn(&draft);
    let has_failed = status != 0 && !watched.was_interrupted;
    if has_failed {
        say(format_args!(
            "warning: the program ended with status {status}, so the manifest may lack what it needs\n  \
             help: it had no variable but PATH and those of --env and --pass-env"
        ));
    }
    let manifest = if output == Path::new(manifest::USUAL_NAME) {
        "".into()
    } else {
        format!(" {}", output.display())
    };
    say(format_args!(
        "wrote {}. Read it, and then run: ratel sign{manifest} -o IMAGE",
        output.display()
    ));
    Ok(if has_failed { status } else { 0 })
}

/// The host tells of its own paths.
fn seen_from(root: &Root, mut events: Vec<Event>) -> Vec<Event> {
    events.retain_mut(|event| {
        let path = Path::new(OsStr::from_bytes(&event.path));
        let Some(inside) = root.folder().and_then(|_| root.inside(path)) else {
            return root.folder().is_none() || event.path.is_empty() || is_kernels_own(path);
        };
        event.path = inside.into_os_string().into_vec();
        true
    });
    events
}

fn words_for_run(options: &Options, program: &str) -> Vec<OsString> {
    let choices = &options.choices;
    let fixed = options
        .environment()
        .into_iter()
        .filter(|(name, _)| !options.pass_env.contains(name) || env::var_os(name).is_none());
    let variables =
        fixed.map(|(name, value)| format!("{name}={value}")).chain(options.pass_env.clone());
    let mut words = Vec::from_iter(variables.map(|setting| format!("--watch-variable={setting}")));
    words.extend(
        monitors::modes(&choices.monitor).map(|(name, mode)| format!("--monitor={name}={mode}")),
    );
    let given = [
        options.backend.map(|backend| format!("--backend={backend}")),
        (choices.version() == SgxVersion::One).then(|| "--sgx=1".into()),
        choices.size.map(|size| format!("--size={size}")),
        choices.tcs.map(|count| format!("--tcs={count}")),
        choices.isolate.then(|| "--isolate".into()),
        (choices.shared_memory == Some(SharedMemory::Private))
            .then(|| "--shared-memory=private".into()),
    ];
    words.extend(given.into_iter().flatten().chain(["--".into(), program.into()]));
    let root = options.root.iter().flat_map(|folder| ["--root".into(), folder.into()]);
    root.chain(words.iter().chain(&options.arguments[1..]).map(OsString::from)).collect()
}

/// The name stays as it was given if the manifest's PATH leads to the same file.
fn program_for_manifest(options: &Options, root: &Root) -> Result<String, Failure> {
    let name = &options.arguments[0];
    if image_file::is_at(name.as_ref()) {
        return Err(Failure::new(format_args!("{name:?} is an image"), "name the program itself"));
    }
    let found = lookup::find_program(name.as_ref(), env::var_os("PATH").as_deref(), root)?;
    let later =
        lookup::find_program(name.as_ref(), Some(options.environment()["PATH"].as_ref()), root);
    let real_folder = |path| root.locate(folder_of(path), true).canonicalize().ok();
    let is_same = later.as_ref().is_ok_and(|later| real_folder(later) == real_folder(&found));
    Ok(if is_same { name.clone() } else { folder_of(&found).join(name).to_string_lossy().into() })
}

fn warn(draft: &text::Draft) {
    let survey = &draft.survey;
    if let Some(why) = &survey.shares_memory {
        let outcome = match draft.options.choices.shared_memory {
            Some(SharedMemory::Private) => "It will fail as the manifest stands",
            _ => "So the manifest has shared_memory = \"public\"",
        };
        say(format_args!(
            "warning: the program needs public shared memory, since {why}. {outcome}\n\
             With that, the host can read and change {}",
            exposure::PUBLIC_MEMORY
        ));
    }
    if let Some(path) = &survey.shared_encrypted_file {
        say(format_args!(
            "warning: processes share a mapping of {}, which an encrypted file does not allow\n  \
             help: use it from one process; for SQLite, choose another journal mode than WAL",
            path.display()
        ));
    }
    if survey.passes_pipes {
        say(
            "warning: the program passes descriptors through a socket pair, or passes a pipe, so the manifest \
             has encrypt_pipes = false. With that, the host can read and change what goes through its pipes",
        );
    }
    if let Some(path) = survey.left_in_tmp.first() {
        say(format_args!(
            "/tmp is private under a manifest, so {} will not outlast a run\n  \
             help: to keep it, list it in `plain`",
            path.display()
        ));
    }
    if let Some(path) = &survey.plain_code {
        say(format_args!(
            "warning: the program runs {}, which the host can change, so the manifest has \
             run_plain_code = true\n  help: to close that, --encrypt its directory",
            path.display()
        ));
    }
}

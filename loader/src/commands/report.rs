//! `ratel report`.

use super::{print, profile};
use crate::config::policy_file::schema::Bytes;
use crate::util::failure::Failure;
use crate::util::whole_files::{self, Output, cannot_write};
use clap::Args;
use ratel_profiler::analysis::Analysis;
use ratel_profiler::output::{diff::Diff, html, json, summary, trace};
use ratel_profiler::{Error, database, findings};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

#[derive(Args)]
pub struct Options {
    /// The file of `ratel profile`
    #[arg(default_value = profile::USUAL_NAME)]
    file: PathBuf,
    /// Print JSON
    #[arg(long, group = "form")]
    json: bool,
    /// Print one page with all the charts
    #[arg(long, group = "form")]
    html: bool,
    /// Print every call as a trace for Perfetto
    #[arg(long, group = "form")]
    trace: bool,
    /// Print the policy that allows only the calls and paths that the run used
    #[arg(long, group = "form")]
    tighter_policy: bool,
    /// Show what has changed from FILE to this profile
    #[arg(long, value_name = "OTHER", conflicts_with_all = ["html", "trace", "tighter_policy"])]
    diff: Option<PathBuf>,
    /// The EPC of the machine that the program is meant for, such as 128M [default: that of the run]
    #[arg(long, value_name = "SIZE")]
    epc_size: Option<Bytes>,
    /// Write to FILE in place of stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

fn cannot_read(path: &Path) -> impl Fn(Error) -> Failure {
    move |error| {
        let help = match error {
            Error::Newer => "use a newer Ratel",
            Error::Database(_) | Error::DeepStack => {
                "it may be damaged: copy it again, or record another"
            }
            _ => "name a file that `ratel profile` wrote",
        };
        Failure::new(format_args!("cannot report on {}: {error}", path.display()), help)
    }
}

pub fn run(options: &Options) -> Result<u8, Failure> {
    if let Some(output) = options.output.as_ref().filter(|path| database::is_profile(path)) {
        return Err(Failure::new(
            format_args!("{} is a profile", output.display()),
            "Ratel will not replace it: give -o another name",
        ));
    } else if options.trace {
        return write_trace(options).map(|()| 0);
    }
    let analyse = |path: &Path| {
        database::open(path)
            .and_then(|it| Analysis::of(&it, options.epc_size.map(|size| size.0)))
            .map_err(cannot_read(path))
    };
    let analysis = analyse(&options.file)?;
    let found = findings::of(&analysis);
    let text = match options
        .diff
        .as_deref()
        .map(analyse)
        .transpose()?
        .map(|other| Diff::between([&analysis, &other]))
    {
        Some(diff) if options.json => format!("{:#}", serde_json::json!(diff)),
        Some(diff) => diff.text(),
        None if options.json => format!("{:#}", json::report(&analysis, &found)),
        None if options.html => html::page(&analysis, &found),
        None if options.tighter_policy => {
            found.into_iter().find_map(|finding| finding.tighter_policy).ok_or_else(|| {
                Failure::new(
                    "the run had no policy that allowed more than it used",
                    "profile it with --policy, or write one with `ratel policy learn`",
                )
            })?
        }
        None => summary::text(&analysis, &found),
    };
    match &options.output {
        Some(path) => whole_files::replace(path, format!("{}\n", text.trim_end()).as_bytes())
            .map(|()| 0)
            .map_err(cannot_write(path)),
        None => print(&text),
    }
}

/// It may be too large to hold.
fn write_trace(options: &Options) -> Result<(), Failure> {
    let database = database::open(&options.file).map_err(cannot_read(&options.file))?;
    let target = options.output.as_deref().unwrap_or("stdout".as_ref());
    let explain = |error| match error {
        Error::File(error) => cannot_write(target)(error),
        other => cannot_read(&options.file)(other),
    };
    if options.output.is_none() {
        return trace::write(&database, BufWriter::new(io::stdout().lock())).map_err(explain);
    }
    let output = Output::open(target).map_err(cannot_write(target))?;
    trace::write(&database, BufWriter::new(output.file())).map_err(explain)?;
    output.finish().map_err(cannot_write(target))
}

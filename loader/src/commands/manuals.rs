//! `ratel man-pages` and `ratel completions`, which derive from the command line's definition.

use crate::commands::cli::CommandLine;
use crate::util::failure::Failure;
use crate::util::whole_files::cannot_write;
use clap::CommandFactory;
use clap_complete::Shell;
use std::fs;
use std::path::Path;

pub fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut CommandLine::command(), "ratel", &mut script);
    String::from_utf8_lossy(&script).into()
}

pub fn write_pages(directory: &Path) -> Result<(), Failure> {
    fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(CommandLine::command(), directory))
        .map_err(cannot_write(directory))
}

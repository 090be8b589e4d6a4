//! `ratel policy`.

mod check;
mod generate;
mod learn;
mod log;

use super::print;
use crate::keys::pair;
use crate::util::failure::Failure;
use clap::Subcommand;
use std::path::PathBuf;

#[derive(Subcommand)]
pub enum Action {
    /// Explain a policy's mistakes, or print its digest and what the kernel enforces of it
    Check {
        /// A policy, or `strangers`
        #[arg(default_value = learn::USUAL_NAME)]
        file: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Watch a program run, and write the smallest policy that allows that run
    Learn(learn::Options),
    /// Verify an audit log, and print it
    #[command(
        after_help = "Exits with 1 if it is rejected, with 2 if it is unfinished, and with 125 if it cannot be judged."
    )]
    Log(Box<log::Options>),
    /// Make a key for audit logs, and its public half FILE.pub
    Keygen { file: PathBuf },
}

pub fn run(action: &Action) -> Result<u8, Failure> {
    match action {
        Action::Check { file, json } => check::run(file, *json),
        Action::Learn(options) => learn::run(options),
        Action::Log(options) => log::run(options),
        Action::Keygen { file } => {
            let public = pair::create(file)?;
            print(&format!(
                "Keep {} secret. In a policy's [audit], `key` names {}.",
                file.display(),
                public.display()
            ))
        }
    }
}

//! What Ratel tells the user on stderr.

use ratel_abi::exit_status::RATEL_FAILED;
use std::fmt::Display;
use std::io::{self, Write};

#[derive(Clone, Debug)]
pub struct Failure {
    pub message: String,
    pub status: u8,
}

impl Failure {
    /// For a message that already holds its remedy.
    pub fn plain(message: impl Display) -> Self {
        Self { message: message.to_string(), status: RATEL_FAILED }
    }

    pub fn new(what: impl Display, help: impl Display) -> Self {
        Self::plain(format_args!("{what}\n  help: {help}"))
    }

    pub fn with_status(self, status: u8) -> Self {
        Self { status, ..self }
    }

    pub fn report(self) -> u8 {
        say(self.message);
        self.status
    }
}

/// Writes to stderr, with the prefix that tells Ratel's lines from the program's.
pub fn say(message: impl Display) {
    let message = message.to_string();
    let lines = message.lines().filter(|line| !line.is_empty());
    let text: String = lines.map(|line| format!("ratel: {line}\n")).collect();
    // A broken stderr is no reason to stop, and there is nowhere to report it.
    let _ = io::stderr().write_all(text.as_bytes());
}

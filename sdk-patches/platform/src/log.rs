//! Ratel's own messages, and the ways in which it stops the enclave.

use crate::{Host, OcallArea};
use alloc::{format, string::String};
use core::fmt::{self, Write};
use ratel_abi::exit_status::RATEL_FAILED;
use ratel_abi::ocall::{Abort, Log, area};

const MOST_COMPLAINTS: usize = 256;

/// A path or other text of the program's, as one line.
pub fn shown(text: &[u8]) -> String {
    let escaped =
        |c: char| if c.is_control() { c.escape_default().collect() } else { String::from(c) };
    String::from_utf8_lossy(text).chars().map(escaped).collect()
}

/// Writes straight to the service buffer.
struct Message(OcallArea, usize);

impl Write for Message {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.1 + text.len() > area::SERVICE_SIZE as usize {
            return Err(fmt::Error);
        }
        self.0.put(area::SERVICE + self.1 as u64, text.as_bytes());
        self.1 += text.len();
        Ok(())
    }
}

impl Host {
    pub fn log(&self, text: &[u8]) {
        for part in text.chunks(area::SERVICE_SIZE as usize) {
            self.call_unchecked(Log { length: self.put(part) });
        }
    }

    /// Sends a line only the first time, so that a program in a loop cannot flood stderr.
    pub fn log_once(&self, text: fmt::Arguments) {
        let text = format!("{text}");
        if self.is_news(text.as_bytes()) {
            self.log(text.as_bytes());
        }
    }

    pub fn is_news(&self, text: &[u8]) -> bool {
        let mut logged = self.logged.lock(self);
        logged.len() < MOST_COMPLAINTS && logged.insert(text.into())
    }

    /// It does not allocate, since the heap may be what failed.
    fn stop(&self, status: u8, ends_run: bool, text: fmt::Arguments) -> ! {
        if self.hardware.thread().is_none() {
            self.hardware.stop();
        }
        let mut message = Message(self.area(), 0);
        // A message that is too long is still worth showing in part.
        let _ = message.write_fmt(text);
        self.hardware.refuse_entries();
        self.call_last(Abort { status, length: message.1, ends_run })
    }

    /// Ends this process with a status and a message.
    pub fn fail(&self, status: u8, message: fmt::Arguments) -> ! {
        self.stop(status, false, message)
    }

    pub fn abort(&self, message: fmt::Arguments) -> ! {
        self.fail(RATEL_FAILED, message)
    }

    /// For evidence of tampering. The program would take an errno for the end of a file, and a
    /// parent a child's death for an ordinary failure, so in a signed image all processes end.
    pub fn end_run(&self, message: fmt::Arguments) -> ! {
        self.stop(RATEL_FAILED, true, message)
    }

    /// Stops the enclave after a reply that Linux could never give.
    pub fn lied(&self, what: impl fmt::Display) -> ! {
        self.end_run(format_args!("the enclave stopped because the host lied: {what}"))
    }
}

//! `ratel keyserver`: takes one request from each connection, and answers it.

mod current;
mod rules;
mod sources;

use super::print;
use crate::config::settings_file::quoted;
use crate::keys::key_file;
use crate::util::failure::{Failure, say};
use crate::util::whole_files::{self, cannot_write};
use clap::Args;
use current::Current;
use p256::pkcs8::{EncodePrivateKey, LineEnding};
use ratel_abi::messages;
use ratel_secrets::exchange::Reply;
use ratel_secrets::{certificate, new_key};
use signal_hook::consts::SIGHUP;
use signal_hook::iterator::Signals;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

const WORKERS: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(10);
const LARGEST_REQUEST: usize = 128 << 10;
const AFTER_A_FAILED_ACCEPT: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Options {
    /// The keys, and who gets them
    #[arg(value_name = "FILE", default_value = "keyserver.toml")]
    rules: PathBuf,
    /// Write that file, with the server's own key and certificate beside it, and exit
    #[arg(long)]
    new: bool,
    /// In place of the file's `listen`. Port 0 takes a free one
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "new")]
    listen: Option<String>,
}

pub fn run(options: &Options) -> Result<u8, Failure> {
    if options.new {
        return create(&options.rules);
    }
    let mut hangups = Signals::new([SIGHUP]).map_err(|error| {
        Failure::new(format_args!("cannot catch SIGHUP: {error}"), "raise `ulimit -n`")
    })?;
    let (current, address) = Current::start(&options.rules, options.listen.as_deref())?;
    let current = Mutex::new(current);
    let address = &address.ok_or_else(|| {
        Failure::new(
            "the key server has no address to listen on",
            "give --listen HOST:PORT, or set `listen` in its file",
        )
    })?;
    let bound = TcpListener::bind(address).and_then(|it| Ok((it.local_addr()?, it)));
    let (address, listener) = bound.map_err(|error| {
        Failure::new(
            format_args!("cannot listen on {address:?}: {error}"),
            "give HOST:PORT, with an address of this machine and a port that is free",
        )
    })?;
    say(format_args!("listening on {address}"));
    let serve = || {
        loop {
            match listener.accept() {
                Ok((stream, peer)) => say(format_args!("{peer}: {}", answer(&current, stream))),
                Err(_) => thread::sleep(AFTER_A_FAILED_ACCEPT),
            }
        }
    };
    thread::scope(|scope| {
        (0..WORKERS).for_each(|_| drop(scope.spawn(serve)));
        // The kernel gives a signal to the first thread if it can, so the workers are left in peace.
        loop {
            if hangups.wait().count() > 0 {
                current.lock().expect("a panic ends the process").reload(None);
            }
        }
    })
}

/// By the rules that hold when the decision is ready, since a PCCS can take long.
fn decide(current: &Mutex<Current>, request: &[u8]) -> Result<(Reply, String), String> {
    let look = || {
        let rules = current.lock().expect("a panic ends the process").rules();
        rules.ok_or("the server cannot use its files; its log says why")
    };
    let mut rules = look()?;
    loop {
        let (grant, latest) = (rules.decide(request)?, look()?);
        if Arc::ptr_eq(&rules, &latest) {
            return Ok(grant);
        }
        rules = latest;
    }
}

/// Gives a line for the log.
fn answer(current: &Mutex<Current>, mut stream: TcpStream) -> String {
    let request = match receive(&mut stream) {
        Ok(request) => request,
        Err(error) => return format!("no request: {error}"),
    };
    let (reply, line) = match decide(current, &request) {
        Ok((reply, what)) => (reply, format!("released {what}")),
        Err(why) => (Reply::Refused(why.clone()), format!("refused: {why}")),
    };
    match stream.write_all(&messages::encode(&reply)) {
        Ok(()) => line,
        Err(error) => format!("{line}, but could not answer: {error}"),
    }
}

/// The limit is on the whole request, so that a slow peer cannot keep a worker.
fn receive(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let (deadline, mut request, mut piece) = (Instant::now() + TIMEOUT, Vec::new(), [0; 4096]);
    stream.set_write_timeout(Some(TIMEOUT))?;
    while request.len() <= LARGEST_REQUEST {
        let left =
            deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?;
        stream.set_read_timeout(Some(left))?;
        match stream.read(&mut piece) {
            Ok(0) => return Ok(request),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            count => request.extend(&piece[..count?]),
        }
    }
    Err(io::Error::other("it is too long"))
}

fn create(path: &Path) -> Result<u8, Failure> {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let [key_name, certificate_name] = ["key", "certificate"].map(|it| format!("{stem}-{it}.pem"));
    let rules = include_str!("template.toml").replace("PRIVATE_KEY", &quoted(&key_name));
    let key = new_key(key_file::random);
    let pem = key.to_pkcs8_pem(LineEnding::LF).expect("a valid key has an encoding");
    let certificate_path = path.with_file_name(certificate_name);
    let files = [
        (path, whole_files::ORDINARY, rules.as_bytes()),
        (&path.with_file_name(key_name), whole_files::SECRET, pem.as_bytes()),
        (&certificate_path, whole_files::ORDINARY, &certificate::certificate_file(&key, None)),
    ];
    if let Some((path, ..)) = files.iter().find(|(path, ..)| path.symlink_metadata().is_ok()) {
        return Err(cannot_write(path)(io::ErrorKind::AlreadyExists.into()));
    }
    for (path, mode, bytes) in files {
        whole_files::create(path, mode, bytes).map_err(cannot_write(path))?;
    }
    print(&format!(
        "Wrote {}. List the keys and the enclaves there, and add this to each manifest:\n\
         key_server = {{ address = \"HOST:PORT\", certificate = {} }}",
        path.display(),
        quoted(&certificate_path.to_string_lossy())
    ))
}

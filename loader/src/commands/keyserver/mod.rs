//! `ratel keyserver`: releases keys to attested enclaves, and keeps the latest root of their volumes.

mod connection;
mod current;
mod database;
mod listener;
mod rules;
mod setup;
mod sources;
mod verdict;
mod volumes;

use crate::util::failure::{Failure, say};
use clap::{Args, Subcommand};
use connection::Server;
use current::Current;
use database::Queue;
use signal_hook::consts::SIGHUP;
use signal_hook::iterator::Signals;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Mutex;

const USUAL_FILE: &str = "keyserver.toml";

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Options {
    /// The keys, and who gets them
    #[arg(value_name = "FILE", default_value = USUAL_FILE)]
    rules: PathBuf,
    /// Write that file, with the server's own key and certificate beside it, and exit
    #[arg(long)]
    new: bool,
    /// In place of the file's `listen`. Port 0 takes a free one
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "new")]
    listen: Option<String>,
    /// Log each verdict as a line of JSON on stdout
    #[arg(long, conflicts_with = "new")]
    json: bool,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Add an image and its keys to the server's file, and make the keys that are missing
    Release(With<setup::Release>),
    /// List the volumes whose roots the server keeps
    Volumes(With<volumes::Listing>),
    /// Record a directory that `ratel crypt` has made or changed
    Register(With<volumes::Directory>),
    /// Go back to a restored backup, and give up all that came after it
    Accept(With<volumes::Directory>),
    /// Drop a volume's root, so that its next run may start with any directory
    Forget(With<volumes::Named>),
}

#[derive(Args)]
struct With<T: Args> {
    #[command(flatten)]
    own: T,
    /// The server's file
    #[arg(long, value_name = "FILE", default_value = USUAL_FILE)]
    file: PathBuf,
}

pub fn run(options: &Options) -> Result<u8, Failure> {
    match &options.action {
        None if options.new => setup::create(&options.rules),
        None => serve(options),
        Some(Action::Release(With { own, file })) => setup::release(file, own),
        Some(Action::Volumes(With { own, file })) => volumes::list(file, own),
        Some(Action::Register(With { own, file })) => volumes::register(file, own),
        Some(Action::Accept(With { own, file })) => volumes::accept(file, own),
        Some(Action::Forget(With { own, file })) => volumes::forget(file, own),
    }
}

fn serve(options: &Options) -> Result<u8, Failure> {
    let cannot_start =
        |error| Failure::new(format_args!("cannot start the server: {error}"), "raise `ulimit -n`");
    let mut hangups = Signals::new([SIGHUP]).map_err(cannot_start)?;
    let (current, address) = Current::start(&options.rules, options.listen.as_deref())?;
    let address = &address.ok_or_else(|| {
        Failure::new(
            "the key server has no address to listen on",
            "give --listen HOST:PORT, or set `listen` in its file",
        )
    })?;
    let bound = TcpListener::bind(address).and_then(|it| Ok((it.local_addr()?, it)));
    let (address, socket) = bound.map_err(|error| {
        Failure::new(
            format_args!("cannot listen on {address:?}: {error}"),
            "give HOST:PORT, with an address of this machine and a port that is free",
        )
    })?;
    say(format_args!("listening on {address}"));
    let database = Queue::start(current.database.clone());
    let server: &Server = Box::leak(Box::new(Server {
        current: Mutex::new(current),
        database,
        logs_json: options.json,
    }));
    listener::start(server, socket).map_err(cannot_start)?;
    // The kernel gives a signal to the first thread if it can, so the others are left in peace.
    loop {
        if hangups.wait().count() > 0 {
            server.current().reload(None);
        }
    }
}

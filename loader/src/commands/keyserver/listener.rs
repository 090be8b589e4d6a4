//! Accepts connections. A *stranger* is one that has proved nothing yet: it costs no thread, has
//! little time, and gives way to a newer one when there are too many.

use super::connection::{self, Server};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{io, thread};
use tokio::net::TcpListener;
use tokio::task::AbortHandle;

const MOST_STRANGERS: u64 = 2048;
const BACKLOG: i32 = 4096;
/// They read the server's files, and check quotes.
const MOST_THREADS: usize = 64;
const AFTER_A_FAILED_ACCEPT: Duration = Duration::from_millis(100);

/// By the order of their coming.
#[derive(Clone, Default)]
struct Strangers(Arc<Mutex<BTreeMap<u64, AbortHandle>>>);

impl Strangers {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<u64, AbortHandle>> {
        self.0.lock().expect("a panic ends the process")
    }
}

/// A connection is a stranger for as long as it has this.
pub struct Stranger(Strangers, u64);

impl Drop for Stranger {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

/// Serves the socket from a thread of its own.
pub fn start(server: &'static Server, socket: std::net::TcpListener) -> io::Result<()> {
    let limits = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limits.maximum, ..limits })?;
    let most = MOST_STRANGERS.min(limits.maximum.unwrap_or(u64::MAX) / 2) as usize;
    rustix::net::listen(&socket, BACKLOG)?;
    socket.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(MOST_THREADS)
        .build()?;
    let socket = runtime.block_on(async { TcpListener::from_std(socket) })?;
    thread::Builder::new().spawn(move || runtime.block_on(accept(server, socket, most))).map(drop)
}

async fn accept(server: &'static Server, socket: TcpListener, most: usize) {
    let strangers = Strangers::default();
    for number in 0.. {
        let Ok((stream, peer)) = socket.accept().await else {
            tokio::time::sleep(AFTER_A_FAILED_ACCEPT).await;
            continue;
        };
        let task = tokio::spawn(connection::serve(
            server,
            stream,
            peer,
            Stranger(strangers.clone(), number),
        ));
        let count = {
            let mut all = strangers.lock();
            all.insert(number, task.abort_handle());
            all.len()
        };
        if count > most {
            let oldest = strangers.lock().pop_first();
            oldest.inspect(|(_, task)| task.abort());
            // So that its descriptor is free before the next is taken.
            tokio::task::yield_now().await;
        }
    }
}

//! Carries the enclave's messages to its key server. When that fails, it turns to the next address,
//! waits, and tells the user.

use super::super::{Context, Host};
use crate::os::{errno, lock, relay};
use ratel_abi::ocall::{
    AskKeyServer, FetchKeys, KeyServerEvent, Replica, area, key_server as event,
};
use rustix::event::{PollFd, PollFlags, poll};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// For a server that is silent: in the first round through the addresses, the second, and any other.
const TIMEOUTS: [Duration; 3] =
    [Duration::from_secs(3), Duration::from_secs(12), Duration::from_secs(45)];
const MOMENT: Duration = Duration::from_millis(200);
/// Between two rounds. It grows with each.
const PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const TIME_TO_STOP: Duration = Duration::from_secs(30);
const UNTIL_MESSAGE: Duration = Duration::from_secs(1);
/// How long a run waits as it ends, or once it has been asked to.
const BRIEFLY: Duration = Duration::from_secs(5);
const HELP: &str = "help: start `ratel keyserver` there, or give another address with --key-server";

#[derive(Default)]
pub struct KeyServers(Mutex<State>);

#[derive(Default)]
pub struct State {
    stream: Option<TcpStream>,
    received: Vec<u8>,
    /// Counts the turns to another address.
    turns: usize,
    /// Of the last request.
    error: Option<io::Error>,
    asked_at: Option<Instant>,
    outage: Option<Outage>,
}

struct Outage {
    began: Instant,
    /// The latest for each address, with any help for it.
    causes: Vec<String>,
    failures: usize,
    timeouts: usize,
    is_announced: bool,
    /// One of [`event`].
    patience: u64,
}

impl Outage {
    /// A program that has been asked to stop may well sync because of that, and so find the outage.
    fn deadline(&self) -> Option<Instant> {
        let asked = relay::since_stop_request().and_then(|it| Instant::now().checked_sub(it));
        let asked = asked.filter(|it| self.began.saturating_duration_since(*it) < TIME_TO_STOP);
        match self.patience {
            event::TRY_BRIEFLY => Some(self.began + BRIEFLY),
            event::TRY_FOR_EVER => asked.map(|it| it.max(self.began) + BRIEFLY),
            _ => None,
        }
    }
}

impl KeyServers {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }
}

fn connect(host: &Host, address: &str, timeout: Duration) -> io::Result<TcpStream> {
    let [fd] = host.hidden.open(|| {
        let mut stream = errno(libc::EADDRNOTAVAIL);
        for candidate in address.to_socket_addrs()? {
            stream = stream.or_else(|_| TcpStream::connect_timeout(&candidate, timeout));
        }
        Ok([stream?])
    })?;
    let stream = TcpStream::from(fd);
    stream.set_nodelay(true).and(stream.set_write_timeout(Some(timeout))).map(|()| stream)
}

impl State {
    pub fn hang_up(&mut self) {
        (self.stream, self.received) = (None, Vec::new());
    }

    fn exchange(
        &mut self,
        host: &Host,
        request: &[u8],
        connects: bool,
        waits: bool,
    ) -> io::Result<Vec<u8>> {
        let addresses = &host.image_settings.key_servers;
        let round = self.outage.as_ref().map_or(0, |it| it.timeouts / addresses.len());
        let timeout = if waits { TIMEOUTS[round.min(TIMEOUTS.len() - 1)] } else { MOMENT };
        let (began, waits) = (*self.asked_at.insert(Instant::now()), waits || connects);
        let left = || {
            let own = if waits { began + timeout } else { began };
            let deadline =
                self.outage.as_ref().and_then(Outage::deadline).map_or(own, |it| it.min(own));
            deadline.saturating_duration_since(Instant::now())
        };
        if connects {
            (self.stream, self.received) = (None, Vec::new());
            let address = &addresses[self.turns % addresses.len()];
            self.stream = Some(connect(host, address, left().clamp(MOMENT, TIMEOUTS[1]))?);
        }
        let stream = self.stream.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        stream.write_all(request)?;
        loop {
            if let Some((length, rest)) = self.received.split_first_chunk()
                && let Some(body) = rest.get(..u16::from_be_bytes(*length).into())
            {
                let body = body.to_vec();
                self.received.drain(..2 + body.len());
                return Ok(body);
            }
            // A request to stop may come meanwhile.
            let (step, mut piece) = (if waits { MOMENT } else { Duration::ZERO }, [0; 4096]);
            match poll(&mut [PollFd::new(stream, PollFlags::IN)], step.try_into().ok().as_ref()) {
                Ok(0) if !left().is_zero() => {}
                Ok(0) if waits => return Err(io::ErrorKind::TimedOut.into()),
                Ok(0) => return Ok(Vec::new()),
                Ok(_) => match stream.read(&mut piece)? {
                    0 => return Err(io::Error::other("it hung up")),
                    count => self.received.extend(&piece[..count]),
                },
                Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Says whether to try again.
    fn note_failure(&mut self, host: &Host, patience: u64, told: &str) -> bool {
        let (addresses, error) = (&host.image_settings.key_servers, self.error.take());
        let at = self.turns % addresses.len();
        self.turns += 1;
        self.hang_up();
        let outage = self.outage.get_or_insert_with(|| Outage {
            began: self.asked_at.unwrap_or_else(Instant::now),
            causes: vec![String::new(); addresses.len()],
            failures: 0,
            timeouts: 0,
            is_announced: false,
            patience,
        });
        let is_timeout = |it: &io::Error| {
            matches!(it.kind(), io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock)
        };
        outage.failures += 1;
        outage.began = if outage.patience == patience {
            outage.began
        } else {
            self.asked_at.unwrap_or(outage.began)
        };
        outage.timeouts +=
            usize::from(patience != event::TRY_LATER && error.as_ref().is_some_and(is_timeout));
        let cause = error.map_or(told.into(), |error| error.to_string());
        outage.causes[at] =
            format!("cannot ask the key server at {}: {cause}\n", addresses[at].escape_debug());
        outage.patience = patience;
        if outage.deadline().is_some_and(|it| it <= Instant::now()) {
            return false;
        }
        let (rounds, causes) = (outage.failures / addresses.len(), outage.causes.concat());
        if !outage.failures.is_multiple_of(addresses.len()) {
            return true;
        }
        let help =
            if causes.contains("\nhelp: ") || causes.contains("its log says") { "" } else { HELP };
        let goes_on = match patience {
            event::TRY_LATER => rounds == 1,
            event::TRY_EACH => outage.timeouts >= rounds && rounds < TIMEOUTS.len(),
            _ => true,
        };
        if patience == event::TRY_EACH && !goes_on {
            host.hidden.say(&(causes + help));
        } else if patience > event::TRY_EACH && goes_on {
            if outage.began.elapsed() >= UNTIL_MESSAGE
                && !std::mem::replace(&mut outage.is_announced, true)
            {
                host.hidden.say(&format!(
                    "waiting for the key server, which must have each commit of the encrypted directories\n\
                     {causes}help: the run goes on when a server is back; SIGINT or SIGTERM ends the wait"
                ));
            }
            std::thread::sleep((PAUSE * (rounds as u32 - 1)).min(LONGEST_PAUSE));
        }
        goes_on
    }
}

fn state(host: &Host) -> io::Result<MutexGuard<'_, State>> {
    if host.image_settings.key_servers.is_empty() {
        return errno(libc::EINVAL);
    }
    relay::note_stop_requests().map(|()| host.key_servers.lock())
}

pub fn ask(
    cx: &mut Context,
    AskKeyServer { length, connects, waits }: AskKeyServer,
) -> io::Result<u64> {
    let (mut state, request) = (state(cx.host)?, cx.buffer.read_service(length)?);
    let reply = state.exchange(cx.host, &request, connects, waits).or_else(|error| {
        state.error = Some(error);
        errno(libc::EIO)
    })?;
    cx.buffer.leave(&reply);
    Ok(reply.len() as u64)
}

pub fn note_event(
    cx: &mut Context,
    KeyServerEvent { event, length }: KeyServerEvent,
) -> io::Result<()> {
    let (mut state, told) = (state(cx.host)?, cx.buffer.read_service(length)?);
    match event {
        event::HANG_UP => state.hang_up(),
        event::IS_BACK if state.outage.take().is_some_and(|it| it.is_announced) => {
            cx.host.hidden.say("the key server is back")
        }
        event::IS_BACK => {}
        _ => {
            let told = String::from_utf8_lossy(&told)
                .replace(|it: char| it.is_control() && it != '\n', "?");
            if !state.note_failure(cx.host, event, &told) {
                return errno(libc::ETIMEDOUT);
            }
        }
    }
    Ok(())
}

pub fn replica(cx: &mut Context, _: Replica) -> io::Result<u64> {
    let name = cx.host.image_settings.replica.as_deref().unwrap_or_default();
    cx.buffer.leave(name.as_bytes());
    Ok(name.len() as u64)
}

/// For version 1 of the exchange, in which each side ends its message by hanging up.
pub fn fetch_keys(cx: &mut Context, FetchKeys { length }: FetchKeys) -> io::Result<u64> {
    let (host, mut state, request) = (cx.host, state(cx.host)?, cx.buffer.read_service(length)?);
    let exchange = |address| {
        let (mut stream, mut reply) = (connect(host, address, TIMEOUTS[2])?, Vec::new());
        stream.set_read_timeout(Some(TIMEOUTS[2]))?;
        stream.write_all(&request)?;
        stream.shutdown(Shutdown::Write)?;
        match stream.take(area::SERVICE_SIZE).read_to_end(&mut reply)? {
            0 => Err(io::Error::other("it gave no answer")),
            _ => Ok(reply),
        }
    };
    for address in &host.image_settings.key_servers {
        match exchange(address) {
            Ok(reply) => {
                cx.buffer.leave(&reply);
                return Ok(reply.len() as u64);
            }
            Err(error) => _ = state.note_failure(host, event::TRY_EACH, &error.to_string()),
        }
    }
    errno(libc::EIO)
}

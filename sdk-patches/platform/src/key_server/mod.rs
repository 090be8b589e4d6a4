//! A run's connection to its key server. The host chooses among the addresses, and does the waiting.

mod roots;

pub use roots::Roots;

use crate::{Host, shown};
use alloc::{format, string::String, vec::Vec};
use ratel_abi::manifest::KeyServer;
use ratel_abi::ocall::{AskKeyServer, KeyServerEvent, key_server as event};
use ratel_secrets::key_server::{Answer, Denial, Greeting, Reply, Request, Session};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

/// Why an attempt has failed. It is empty if the host knows that better.
type Cause = String;

#[derive(Serialize, Deserialize)]
pub struct Connection {
    server: KeyServer,
    /// Until the program starts. After that, a run has no need for quotes or for the server's rules.
    is_starting: bool,
    has_failed: bool,
    #[serde(skip)]
    session: Option<Session>,
}

fn exchange(host: &Host, bytes: &[u8], connects: bool, waits: bool) -> Result<Vec<u8>, Cause> {
    host.fetch_bytes(AskKeyServer { length: host.put(bytes), connects, waits })
        .or(Err(Cause::new()))
}

impl Connection {
    /// Also gives a key for each of the manifest's names.
    pub fn begin(host: &'static Host, server: &KeyServer) -> (Self, Zeroizing<Vec<Vec<u8>>>) {
        let mut this =
            Self { server: server.clone(), is_starting: true, has_failed: false, session: None };
        loop {
            match this.connect(host, true).and_then(|()| this.ask_for_keys(host)) {
                Ok(keys) => {
                    this.note_success(host);
                    return (this, keys);
                }
                Err(cause) if this.tries_again(host, &cause, event::TRY_EACH) => {}
                Err(_) => host.abort(format_args!("the program cannot start without its keys")),
            }
        }
    }

    fn connect(&mut self, host: &'static Host, waits: bool) -> Result<(), Cause> {
        let random = move |into: &mut [u8]| host.fill_with_random(into);
        let (greeting, hello) = Greeting::new(&self.server.public_key, random);
        let why = match greeting.finish(&exchange(host, &hello, true, waits)?) {
            Some(Ok(session)) => {
                self.session = Some(session);
                return Ok(());
            }
            Some(Err(why)) => format!("it refused: {}", shown(why.as_bytes())),
            None => "the answer is not from the server whose certificate the manifest pins".into(),
        };
        Err(format!("{why}\nhelp: check the address, or sign again with that server's certificate"))
    }

    fn ask_for_keys(&mut self, host: &'static Host) -> Result<Zeroizing<Vec<Vec<u8>>>, Cause> {
        let data = self.session.as_ref().expect("it is connected").report_data;
        let (names, quote) = (self.server.names.clone(), crate::secrets::quote(host, &data));
        match self.send(host, Some(&Request::Keys { names, quote }), true)? {
            Some(Answer::Keys(keys)) if keys.len() == self.server.names.len() => Ok(keys),
            _ => Err(Cause::new()),
        }
    }

    /// Gives the answer to the oldest request that has had none, if it has come.
    fn send(
        &mut self,
        host: &'static Host,
        request: Option<&Request>,
        waits: bool,
    ) -> Result<Option<Answer>, Cause> {
        if self.session.is_none() {
            self.connect(host, waits)?;
            self.is_starting.then(|| self.ask_for_keys(host)).transpose()?;
        }
        let session = self.session.as_mut().expect("it is connected");
        let frame = request.map_or(Some(Vec::new()), |it| session.seal(it));
        let body = exchange(host, &frame.ok_or("the request is too long")?, false, waits)?;
        if body.is_empty() && !waits {
            return Ok(None);
        }
        match session.open::<Reply>(&body).ok_or("its reply was altered, or is out of place")? {
            Ok(answer) => Ok(Some(answer)),
            Err(Denial::Unavailable(why)) => Err(shown(why.as_bytes())),
            Err(Denial::Refused(why)) => host.end_run(format_args!(
                "the key server refused: {}\nhelp: mend the server's file; `ratel measure IMAGE` prints this image's identity",
                shown(why.as_bytes())
            )),
        }
    }

    /// For a request that must be answered, while no other is under way.
    fn ask(&mut self, host: &'static Host, request: &Request) -> Answer {
        loop {
            match self.send(host, Some(request), true) {
                Ok(answer) => {
                    self.note_success(host);
                    return answer.expect("it has waited");
                }
                Err(cause) => self.wait_for_server(host, &cause),
            }
        }
    }

    /// `patience` is one of the events that tell of a failure.
    fn tries_again(&mut self, host: &Host, cause: &str, patience: u64) -> bool {
        (self.session, self.has_failed) = (None, true);
        host.call(KeyServerEvent { event: patience, length: host.put(cause.as_bytes()) }).is_ok()
    }

    fn wait_for_server(&mut self, host: &Host, cause: &str) {
        if !self.tries_again(host, cause, event::TRY_FOR_EVER) {
            host.end_run(format_args!(
                "the run ends without its key server; all that it has synced is on the disk"
            ));
        }
    }

    fn note_success(&mut self, host: &Host) {
        if core::mem::take(&mut self.has_failed) {
            host.call_unchecked(KeyServerEvent { event: event::IS_BACK, length: 0 });
        }
    }
}

//! One connection: an enclave's session, a request in version 1 of the exchange, or a health check.

use super::current::Current;
use super::database::{Job, Queue};
use super::listener::Stranger;
use super::rules::{Grant, Rules};
use super::verdict::Verdict;
use crate::config::manifest::schema::KeyName;
use crate::keys::key_file;
use ratel_abi::messages::encode;
use ratel_secrets::key_server::*;
use ratel_secrets::{exchange, public_point};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};

/// A stranger has this long for all of its request.
const TIMEOUT: Duration = Duration::from_secs(10);
/// A run that has been quiet for longer connects again.
const LONGEST_SILENCE: Duration = Duration::from_secs(600);
const LINGER: Duration = Duration::from_secs(1);
const LARGEST_REQUEST: u64 = 128 << 10;
const BAD_FILES: &str = "the server cannot use its files; its log says why";

pub struct Server {
    pub current: Mutex<Current>,
    pub database: Queue,
    pub logs_json: bool,
}

struct Connection {
    server: &'static Server,
    stream: BufReader<TcpStream>,
    peer: SocketAddr,
    /// With the time at which it is dropped.
    stranger: Option<(Stranger, Instant)>,
    grant: Option<Grant>,
}

impl Server {
    pub fn current(&self) -> MutexGuard<'_, Current> {
        self.current.lock().expect("a panic ends the process")
    }

    /// By the rules that hold when the decision is ready, since a PCCS can take long.
    fn decide<T>(
        &self,
        decide: impl Fn(&Rules, &mut Verdict) -> Result<T, Denial>,
    ) -> (Result<T, Denial>, Verdict) {
        let mut verdict = Verdict { verdict: "released", ..Verdict::default() };
        let look = || self.current().rules().ok_or(Denial::Unavailable(BAD_FILES.into()));
        let mut attempt = || {
            let mut rules = look()?;
            loop {
                let (grant, latest) = (decide(&rules, &mut verdict)?, look()?);
                if Arc::ptr_eq(&rules, &latest) {
                    return Ok(grant);
                }
                rules = latest;
            }
        };
        (attempt(), verdict)
    }
}

/// For what reads files, or asks a PCCS.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("a panic ends the process")
}

fn refused(why: &str) -> Denial {
    Denial::Refused(why.into())
}

pub async fn serve(
    server: &'static Server,
    stream: TcpStream,
    peer: SocketAddr,
    stranger: Stranger,
) {
    let _ = stream.set_nodelay(true);
    let stranger = Some((stranger, Instant::now() + TIMEOUT));
    let mut it = Connection { server, stream: BufReader::new(stream), peer, stranger, grant: None };
    if it.serve().await.is_ok() {
        // To close with bytes unread could make the peer lose the answer.
        let _ = it.stream.shutdown().await;
        let _ = timeout(LINGER, tokio::io::copy(&mut it.stream, &mut tokio::io::sink())).await;
    }
}

impl Connection {
    fn deadline(&self) -> Instant {
        self.stranger.as_ref().map_or_else(|| Instant::now() + LONGEST_SILENCE, |it| it.1)
    }

    async fn read(&mut self, count: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        timeout_at(self.deadline(), self.stream.read_exact(&mut bytes)).await??;
        Ok(bytes)
    }

    async fn read_length(&mut self) -> io::Result<usize> {
        Ok(timeout_at(self.deadline(), self.stream.read_u16()).await??.into())
    }

    async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        timeout(TIMEOUT, self.stream.write_all(bytes)).await?
    }

    fn log(&self, mut verdict: Verdict, denial: Option<&Denial>) {
        (verdict.verdict, verdict.reason) = match denial {
            Some(Denial::Refused(why)) => ("refused", Some(why.clone())),
            Some(Denial::Unavailable(why)) => ("unavailable", Some(why.clone())),
            None => (verdict.verdict, verdict.reason),
        };
        verdict.log(self.peer, self.server.logs_json);
    }

    async fn serve(&mut self) -> io::Result<()> {
        let start = self.read(2).await?;
        match &start[..] {
            b"GE" | b"HE" => self.check_health(start == b"GE").await,
            _ if start == exchange::START => self.serve_version_1(start).await,
            _ if PREAMBLE.starts_with(&start)
                && PREAMBLE[2..] == self.read(PREAMBLE.len() - 2).await? =>
            {
                self.serve_session().await
            }
            _ => self.refuse_version_1(Verdict::default(), refused(MALFORMED)).await,
        }
    }

    async fn check_health(&mut self, wants_body: bool) -> io::Result<()> {
        let (mut line, server, deadline) = (Vec::new(), self.server, self.deadline());
        timeout_at(deadline, (&mut self.stream).take(1024).read_until(b'\n', &mut line)).await??;
        let (status, text) = if line.split(|it| b" ?".contains(it)).nth(1) != Some(b"/health") {
            ("404 Not Found", "this server answers only /health")
        } else if blocking(|| server.current().rules()).await.is_none() {
            ("503 Service Unavailable", BAD_FILES)
        } else if server.database.submit(Job::Check).await.is_err() {
            ("503 Service Unavailable", Queue::FAILURE)
        } else {
            ("200 OK", "ok")
        };
        let (length, body) =
            (text.len() + 1, if wants_body { format!("{text}\n") } else { "".into() });
        let head =
            format!("Content-Type: text/plain\r\nContent-Length: {length}\r\nConnection: close");
        self.write(format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}").as_bytes()).await
    }

    async fn refuse_version_1(&mut self, verdict: Verdict, denial: Denial) -> io::Result<()> {
        self.log(verdict, Some(&denial));
        let (Denial::Refused(why) | Denial::Unavailable(why)) = denial;
        self.write(&encode(&exchange::Reply::Refused(why))).await
    }

    async fn serve_version_1(&mut self, mut bytes: Vec<u8>) -> io::Result<()> {
        let (server, deadline) = (self.server, self.deadline());
        let length =
            timeout_at(deadline, (&mut self.stream).take(LARGEST_REQUEST).read_to_end(&mut bytes))
                .await??;
        let Some(request) =
            exchange::Request::parse(&bytes).filter(|_| length < LARGEST_REQUEST as usize)
        else {
            return self.refuse_version_1(Verdict::default(), refused(MALFORMED)).await;
        };
        let decide = move |rules: &Rules, verdict: &mut Verdict| {
            if request.server_key != public_point(&rules.own_key) {
                return Err(refused(OTHER_SERVER));
            }
            let grant =
                rules.decide(&request.quote, request.report_data(), &request.names, verdict)?;
            let keys = Vec::from_iter(grant.keys.iter().map(Vec::as_slice));
            request.grant(&rules.own_key, &keys, key_file::random()).ok_or(refused(MALFORMED))
        };
        match blocking(move || server.decide(decide)).await {
            (Ok(reply), verdict) => {
                self.log(verdict, None);
                self.write(&encode(&reply)).await
            }
            (Err(denial), verdict) => self.refuse_version_1(verdict, denial).await,
        }
    }

    async fn serve_session(&mut self) -> io::Result<()> {
        let (server, length) = (self.server, self.read_length().await?);
        let hello = self.read(if length == HELLO_SIZE { length } else { 0 }).await?;
        let random =
            |into: &mut [u8]| getrandom::fill(into).expect("the kernel gives random bytes");
        let (session, answer) = blocking(move || {
            let own_key = server.current().own_key();
            Session::accept(&own_key, &hello, random)
        })
        .await;
        self.write(&answer).await?;
        match session {
            Ok(mut session) => while self.answer_some(&mut session).await? {},
            Err(why) => self.log(Verdict::default(), Some(&refused(why))),
        }
        Ok(())
    }

    fn has_whole_frame(&self) -> bool {
        let bytes = self.stream.buffer().split_first_chunk();
        bytes.is_some_and(|(length, rest)| rest.len() >= u16::from_be_bytes(*length).into())
    }

    /// Takes all requests that have come, so that they share one flush of the database's. Says
    /// whether the session goes on.
    async fn answer_some(&mut self, session: &mut Session) -> io::Result<bool> {
        let mut pending = Vec::new();
        while pending.is_empty() || self.has_whole_frame() {
            let length = self.read_length().await?;
            let job = match session.open(&self.read(length).await?) {
                Some(Request::Keys { names, quote }) if pending.is_empty() => {
                    let reply = self.release(session.report_data, names, quote).await;
                    return self.reply(session, reply).await;
                }
                Some(request) => self.admit(request),
                None => {
                    Err(Denial::Unavailable("a request was altered, or is out of place".into()))
                }
            };
            match job {
                Ok(job) => pending.push((job.clone(), self.server.database.submit(job))),
                Err(denial) => {
                    self.log(Verdict::default(), Some(&denial));
                    return self.reply(session, Err(denial)).await;
                }
            }
        }
        for (job, outcome) in pending {
            let reply = outcome.await;
            self.note(&job, &reply);
            if !self.reply(session, reply).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn reply(&mut self, session: &mut Session, reply: Reply) -> io::Result<bool> {
        self.write(&session.seal(&reply).ok_or(io::ErrorKind::InvalidData)?).await?;
        Ok(!matches!(reply, Err(_) | Ok(Answer::Superseded)))
    }

    async fn release(&mut self, data: [u8; 64], names: Vec<String>, quote: Vec<u8>) -> Reply {
        let server = self.server;
        let (grant, verdict) = blocking(move || {
            server.decide(|rules, verdict| rules.decide(&quote, data, &names, verdict))
        })
        .await;
        self.log(verdict, grant.as_ref().err());
        let keys = std::mem::take(&mut self.grant.insert(grant?).keys);
        self.stranger = None;
        Ok(Answer::Keys(keys))
    }

    fn admit(&self, request: Request) -> Result<Job, Denial> {
        let (job, is_shared) = match request {
            Request::Look { volume, is_shared } => (Job::Look(volume), is_shared),
            Request::TakeEpoch { volume, seen, holder } => {
                (Job::TakeEpoch(volume, seen, holder), false)
            }
            Request::Advance { volume, commit, holder } => {
                (Job::Advance(volume, commit, holder), false)
            }
            Request::Keys { .. } => return Err(refused(MALFORMED)),
        };
        let volume @ VolumeName { key, name, replica, previous_key } =
            job.volume().expect("each of those has one");
        [key, name]
            .into_iter()
            .chain(replica)
            .chain(previous_key)
            .try_for_each(|it| KeyName::check(it).map(drop))
            .map_err(Denial::Refused)?;
        if !matches!(job, Job::Advance(..)) {
            self.grant.as_ref().ok_or(refused(MALFORMED))?.check(volume, is_shared)?;
        }
        Ok(job)
    }

    fn note(&mut self, job: &Job, reply: &Reply) {
        let (volume, enclave) = (
            job.volume().map(VolumeName::to_string),
            self.grant.as_ref().map(|it| it.enclave.clone()),
        );
        let verdict = Verdict { volume, enclave, ..Verdict::default() };
        match (job, reply) {
            (_, Ok(Answer::Advanced)) => self.stranger = None,
            (Job::TakeEpoch(_, seen, _), Ok(Answer::Record(record)))
                if record.root == seen.root =>
            {
                self.log(
                    Verdict { verdict: "new-epoch", epoch: Some(record.epoch), ..verdict },
                    None,
                )
            }
            (Job::Advance(name, ..), Ok(Answer::Superseded)) => {
                let reason = Some(format!("the epoch of the volume {name} is not this run's"));
                self.log(Verdict { verdict: "superseded", reason, ..verdict }, None)
            }
            _ => {}
        }
    }
}

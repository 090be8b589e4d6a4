//! Keeps the key server's record of each volume in step with the volume's commits.

use super::{Cause, Connection};
use crate::Host;
use alloc::collections::{BTreeMap, VecDeque};
use alloc::string::String;
use ratel_abi::manifest::{Key, VolumeRules};
use ratel_abi::ocall::{KeyServerEvent, Replica, key_server as event};
use ratel_secrets::key_server::{Answer, Holder, Request, VolumeName};
use ratel_volume::{Commit, Record};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Kept {
    name: VolumeName,
    is_shared: bool,
    /// In milliseconds.
    window: u64,
    newest: Option<Commit>,
    /// The number and the time of each commit that the server has not acknowledged.
    pending: VecDeque<(u64, u64)>,
}

#[derive(Serialize, Deserialize)]
pub struct Roots {
    connection: Connection,
    holder: Holder,
    /// By their numbers in the run.
    volumes: BTreeMap<u16, Kept>,
    /// While the run ends, it does not wait long.
    is_closing: bool,
    /// When a server has last failed a commit that did not have to wait.
    failed_at: u64,
    /// The volume and the commit's number, for each request of this session that has had no reply.
    #[serde(skip)]
    sent: VecDeque<(u16, u64)>,
}

fn milliseconds(host: &Host) -> u64 {
    let [seconds, nanoseconds] = host.coarse_time();
    seconds * 1000 + nanoseconds / 1_000_000
}

impl Roots {
    pub fn new(host: &Host, connection: Connection) -> Self {
        let (holder, volumes, sent) = (host.random_key(), BTreeMap::new(), VecDeque::new());
        Self { connection, holder, volumes, is_closing: false, failed_at: 0, sent }
    }

    /// It does nothing for a volume that has no name.
    pub fn add(&mut self, host: &Host, volume: u16, key: &Key, rules: &VolumeRules) {
        let Some(name) = &rules.name else { return };
        // The server's file says which names a host may choose.
        let replica = host.fetch_bytes(Replica {}).ok().and_then(|it| String::from_utf8(it).ok());
        let replica = replica.filter(|it| !it.is_empty() && !rules.is_read_only);
        let provisioned =
            |key: &Key| if let Key::Provisioned(key) = key { Some(key.clone()) } else { None };
        let previous_key =
            rules.previous_key.as_ref().filter(|it| *it != key).and_then(provisioned);
        let key = provisioned(key).expect("the signer allows a name only with such a key");
        let kept = Kept {
            name: VolumeName { key, name: name.clone(), replica, previous_key },
            is_shared: rules.is_read_only,
            window: rules.rollback_window,
            newest: None,
            pending: VecDeque::new(),
        };
        self.volumes.insert(volume, kept);
    }

    pub fn name(&self, volume: u16) -> Option<&VolumeName> {
        self.volumes.get(&volume).map(|it| &it.name)
    }

    /// Once all volumes are open.
    pub fn finish_start(&mut self, host: &Host) {
        self.connection.is_starting = false;
        if self.volumes.values().all(|it| it.newest.is_none()) {
            host.call_unchecked(KeyServerEvent { event: event::HANG_UP, length: 0 });
        }
    }

    fn kept(&mut self, volume: u16) -> &mut Kept {
        self.volumes.get_mut(&volume).expect("it has a record")
    }

    fn ask_for_record(&mut self, host: &'static Host, request: Request) -> Record {
        match self.connection.ask(host, &request) {
            Answer::Record(record) => record,
            _ => unreachable!("the server answers each request in its kind"),
        }
    }

    pub fn record(&mut self, host: &'static Host, volume: u16) -> Option<Record> {
        let Kept { name, is_shared, .. } = self.volumes.get(&volume)?;
        Some(
            self.ask_for_record(
                host,
                Request::Look { volume: name.clone(), is_shared: *is_shared },
            ),
        )
    }

    pub fn take_epoch(&mut self, host: &'static Host, volume: u16, seen: &Record) -> Record {
        let (holder, volume) = (self.holder, self.kept(volume).name.clone());
        self.ask_for_record(host, Request::TakeEpoch { volume, seen: *seen, holder })
    }

    /// Returns once the server has the commit, unless the manifest allows a window for that.
    pub fn advance(&mut self, host: &'static Host, volume: u16, commit: Commit) {
        let is_starting = self.connection.is_starting;
        let kept = self.kept(volume);
        let window = if is_starting { 0 } else { kept.window };
        let now = if kept.window == 0 { 0 } else { milliseconds(host) };
        if kept.newest.replace(commit) != Some(commit) {
            kept.pending.push_back((commit.number, now));
        }
        while self.is_overdue(volume, now, window) && self.insist(host) {}
        if window != 0 && now.abs_diff(self.failed_at) > window / 4 {
            self.send_without_waiting(host, now);
        }
    }

    fn is_overdue(&mut self, volume: u16, now: u64, window: u64) -> bool {
        let pending = &self.kept(volume).pending;
        pending.len() > VolumeRules::LONGEST_WINDOW
            || pending.front().is_some_and(|(_, time)| now.abs_diff(*time) >= window)
    }

    fn has_pending(&self) -> bool {
        self.volumes.values().any(|it| !it.pending.is_empty())
    }

    fn send_without_waiting(&mut self, host: &'static Host, now: u64) {
        while self.has_pending() {
            match self.step(host, false) {
                Ok(true) => {}
                Ok(false) => return,
                // A connection that has merely been idle for too long is made anew at once.
                Err(cause) if self.connection.tries_again(host, &cause, event::TRY_LATER) => {}
                Err(_) => {
                    self.failed_at = now;
                    return;
                }
            }
        }
    }

    /// One step that waits. False if it gives up.
    fn insist(&mut self, host: &'static Host) -> bool {
        match self.step(host, true) {
            Ok(_) => {}
            Err(cause) if self.is_closing => {
                return self.connection.tries_again(host, &cause, event::TRY_BRIEFLY);
            }
            Err(cause) => self.connection.wait_for_server(host, &cause),
        }
        true
    }

    /// Sends the newest commit of one volume if it must, and takes one reply. Says whether it has
    /// done either.
    fn step(&mut self, host: &'static Host, waits: bool) -> Result<bool, Cause> {
        if self.connection.session.is_none() {
            self.sent.clear();
        }
        let unsent = self.volumes.iter().find_map(|(volume, kept)| {
            let commit = kept.newest.filter(|_| !kept.pending.is_empty())?;
            let is_sent = self.sent.iter().rev().find(|it| it.0 == *volume)
                == Some(&(*volume, commit.number));
            (!is_sent).then(|| (*volume, commit, kept.name.clone()))
        });
        self.sent.extend(unsent.as_ref().map(|(volume, commit, _)| (*volume, commit.number)));
        let request = unsent.map(|(_, commit, volume)| Request::Advance {
            volume,
            commit,
            holder: self.holder,
        });
        let Some(answer) = self.connection.send(host, request.as_ref(), waits)? else {
            return Ok(request.is_some());
        };
        let (volume, number) = self.sent.pop_front().expect("the server answers only requests");
        let Kept { name, pending, .. } = self.kept(volume);
        if answer != Answer::Advanced {
            superseded(host, name);
        }
        pending.drain(..pending.partition_point(|it| it.0 <= number));
        self.connection.note_success(host);
        Ok(true)
    }

    /// Before and after the commits that end the run. No `fsync` returns in between.
    pub fn set_closing(&mut self, host: &'static Host, is_closing: bool) {
        while self.is_closing && self.has_pending() && self.insist(host) {}
        if self.is_closing && self.has_pending() {
            host.log(b"warning: the key server has not heard of the run's last changes, so the host could undo them\n\
                help: they are on the disk, and the next run tells the server");
        }
        self.is_closing = is_closing;
    }
}

fn superseded(host: &Host, name: &VolumeName) -> ! {
    host.end_run(format_args!(
        "the key server says that the volume {name} is no longer this run's: another run has taken it over, or its owner has\n\
         help: run only one copy, or give each its own --replica; all key servers must share one database"
    ))
}

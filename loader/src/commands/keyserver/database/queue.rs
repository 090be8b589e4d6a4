//! The server's way to its database. One thread has the connection, and puts all requests that have
//! come during a transaction into the next, so that they share a flush.

use super::{Database, Location};
use crate::util::failure::say;
use ratel_secrets::key_server::{Answer, Denial, Holder, Reply, VolumeName};
use ratel_volume::{Commit, Record};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;
use tokio::sync::oneshot;

const MOST_WAITING: usize = 1 << 14;
const LARGEST_BATCH: usize = 1024;
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub enum Job {
    Check,
    Look(VolumeName),
    TakeEpoch(VolumeName, Record, Holder),
    Advance(VolumeName, Commit, Holder),
}

type Waiting = (Job, oneshot::Sender<Answer>);

impl Job {
    pub fn volume(&self) -> Option<&VolumeName> {
        match self {
            Self::Check => None,
            Self::Look(volume) | Self::TakeEpoch(volume, ..) | Self::Advance(volume, ..) => {
                Some(volume)
            }
        }
    }

    fn run(&self, database: &mut Database) -> Result<Answer, String> {
        Ok(match self {
            Self::Check => database.versions().map(|_| Answer::Advanced)?,
            Self::Look(volume) => Answer::Record(database.latest(volume)?),
            Self::TakeEpoch(volume, seen, holder) => {
                Answer::Record(database.take_epoch(volume, seen, holder)?)
            }
            Self::Advance(volume, commit, holder) => {
                match database.advance(volume, *commit, holder)? {
                    true => Answer::Advanced,
                    false => Answer::Superseded,
                }
            }
        })
    }
}

pub struct Queue {
    jobs: SyncSender<Waiting>,
}

impl Queue {
    pub const FAILURE: &str = "the server cannot use its database; its log says why";

    pub fn start(location: Location) -> Self {
        let (jobs, waiting) = mpsc::sync_channel(MOST_WAITING);
        let mut worker = Worker { location, database: None, inode: None, said: None };
        thread::spawn(move || worker.serve(&waiting));
        Self { jobs }
    }

    /// The job is queued at once, and is dropped if nobody waits for it any longer.
    pub fn submit(&self, job: Job) -> impl Future<Output = Reply> + use<> {
        let (sender, answer) = oneshot::channel();
        let _ = self.jobs.try_send((job, sender));
        async {
            let answer = tokio::time::timeout(TIMEOUT, answer).await.ok().and_then(Result::ok);
            answer.ok_or_else(|| Denial::Unavailable(Self::FAILURE.into()))
        }
    }
}

struct Worker {
    location: Location,
    database: Option<Database>,
    /// Of SQLite's file, once that has been opened.
    inode: Option<u64>,
    /// The failure that the log has last told of.
    said: Option<String>,
}

impl Worker {
    fn serve(&mut self, waiting: &Receiver<Waiting>) {
        self.run(Vec::new());
        while let Ok(first) = waiting.recv() {
            let all = [first].into_iter().chain(waiting.try_iter().take(LARGEST_BATCH));
            let mut batch = Vec::from_iter(all.filter(|(_, sender)| !sender.is_closed()));
            // Servers that lock rows in one order cannot deadlock.
            batch.sort_by_cached_key(|(job, _)| job.volume().map(VolumeName::to_string));
            self.run(batch);
        }
    }

    fn run(&mut self, batch: Vec<Waiting>) {
        // The database may have restarted since the connection was last used.
        let was_open = self.database.is_some();
        match self
            .transact(&batch)
            .or_else(|cause| if was_open { self.transact(&batch) } else { Err(cause) })
        {
            Ok(answers) => {
                self.said.take().inspect(|_| say("the database is back"));
                batch.into_iter().zip(answers).for_each(|((_, sender), it)| _ = sender.send(it));
            }
            Err(cause) if self.said.as_ref() != Some(&cause) => {
                say(format_args!(
                    "cannot use the database: {cause}\n  help: check `database` in the server's file; until then, runs wait for their volumes"
                ));
                self.said = Some(cause);
            }
            Err(_) => {}
        }
    }

    /// After a failure the connection is gone, and with it the transaction.
    fn transact(&mut self, batch: &[Waiting]) -> Result<Vec<Answer>, String> {
        if self.inode.is_some() && self.inode != self.location.inode() {
            return Err(
                "its file has been removed or replaced; put it back, and restart the server".into(),
            );
        } else if self.location.is_unused()
            && batch.iter().all(|(job, _)| matches!(job, Job::Check))
        {
            return Ok(batch.iter().map(|_| Answer::Advanced).collect());
        }
        let mut database =
            self.database.take().map_or_else(|| Database::open(&self.location), Ok)?;
        self.inode = self.location.inode();
        let are_several = batch.len() > 1 || matches!(batch, [(Job::TakeEpoch(..), _)]);
        are_several.then(|| database.0.begin()).transpose()?;
        let answers =
            batch.iter().map(|(job, _)| job.run(&mut database)).collect::<Result<_, _>>()?;
        are_several.then(|| database.0.execute("COMMIT")).transpose()?;
        self.database = Some(database);
        Ok(answers)
    }
}

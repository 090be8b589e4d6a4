//! The rules as their files stand now. While those are invalid, there are none.

use super::database::Location;
use super::rules::Rules;
use super::sources::{Sources, is_being_written};
use crate::util::failure::{Failure, say};
use ratel_secrets::SecretKey;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

/// Half a file can be valid: a release without its `min_version`, or a key without its last digits.
/// So a change counts only when it has stood for this long.
const QUIET_PERIOD: Duration = Duration::from_millis(500);
const ATTEMPTS: usize = 4;

pub struct Current {
    path: PathBuf,
    /// Of the last rules that were valid.
    sources: Sources,
    /// Or else what was last said about them.
    rules: Result<Arc<Rules>, String>,
    /// The file's `listen`, if the server is bound by it.
    listen: Option<String>,
    /// As at the start.
    pub database: Location,
    /// Of the last rules that were valid, so that a mistake in the file holds up no commit.
    own_key: SecretKey,
}

impl Current {
    /// Also gives the address to listen on, which is `listen` or else the file's.
    pub fn start(path: &Path, listen: Option<&str>) -> Result<(Self, Option<String>), Failure> {
        let mut sources = Sources::default();
        let rules = Rules::read_to_serve(path, &mut sources)?;
        let (database, own_key) = (rules.database.clone(), rules.own_key.clone());
        let from_file = rules.listen.clone().filter(|_| listen.is_none());
        let address = listen.map(String::from).or(from_file.clone());
        Ok((
            Self {
                path: path.into(),
                sources,
                rules: Ok(rules.into()),
                listen: from_file,
                database,
                own_key,
            },
            address,
        ))
    }

    pub fn rules(&mut self) -> Option<Arc<Rules>> {
        if self.rules.is_err() || !self.sources.are_current() {
            let said = self.rules.as_ref().err().cloned();
            self.reload(said.as_deref());
        }
        self.rules.as_ref().ok().cloned()
    }

    pub fn own_key(&mut self) -> SecretKey {
        self.rules();
        self.own_key.clone()
    }

    /// Says how it went, unless that is what has been `said`.
    pub fn reload(&mut self, said: Option<&str>) {
        let outcome = self.read_when_quiet();
        let path = self.path.display();
        match outcome {
            Ok((rules, sources)) => {
                if let Some(bound) = self.listen.as_ref().filter(|_| rules.listen != self.listen) {
                    say(format_args!(
                        "warning: `listen` has changed, but the server stays on {bound}\n  help: restart it"
                    ));
                }
                if rules.database != self.database {
                    say(
                        "warning: `database` has changed, but the server stays with the old one\n  help: restart it",
                    );
                }
                say(format_args!("reloaded {path}"));
                self.own_key = rules.own_key.clone();
                (self.rules, self.sources) = (Ok(rules.into()), sources);
            }
            Err(Failure { message, .. }) => {
                if said != Some(&message) {
                    say(format_args!("{message}\nno key is released until that is mended"));
                }
                self.rules = Err(message);
            }
        }
    }

    fn read_when_quiet(&self) -> Result<(Rules, Sources), Failure> {
        let unfinished = |path: &Path| {
            Failure::new(
                format_args!("{} is still being written", path.display()),
                "close it; or write a new file, and rename that into its place",
            )
        };
        let mut restless = self.path.clone();
        for _ in 0..ATTEMPTS {
            let mut sources = self.sources.for_reload();
            let rules = Rules::read_to_serve(&self.path, &mut sources)?;
            let changed = sources.changed_since(&self.sources);
            let Some(first) = changed.first() else { return Ok((rules, sources)) };
            if let Some(path) = changed.iter().find(|path| is_being_written(path)) {
                return Err(unfinished(path));
            }
            restless = first.into();
            thread::sleep(QUIET_PERIOD);
            if sources.are_current() {
                return Ok((rules, sources));
            }
        }
        Err(unfinished(&restless))
    }
}

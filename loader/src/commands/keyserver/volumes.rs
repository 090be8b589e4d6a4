//! The owner's commands on volumes. They work on the database itself, so no request from a host can
//! do the same.

use super::database::{Database, Row};
use super::rules::Rules;
use super::sources::Sources;
use crate::commands::{crypt, print};
use crate::config::manifest::schema::KeyName;
use crate::config::settings_file::{quoted, suggestion};
use crate::keys::key_file;
use crate::util::failure::Failure;
use clap::Args;
use ratel_secrets::key_server::VolumeName;
use ratel_volume::{History, Record, Stale, master_key};
use serde_json::json;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

#[derive(Args)]
pub struct Listing {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct Named {
    /// The manifest's `key` and `volume`, and the replica if there are any
    #[arg(value_name = "KEY/VOLUME[/REPLICA]", value_parser = name)]
    volume: VolumeName,
}

#[derive(Args)]
pub struct Directory {
    #[command(flatten)]
    named: Named,
    /// The encrypted directory, or a copy of it. It is only read
    directory: PathBuf,
}

fn name(text: &str) -> Result<VolumeName, String> {
    let mut parts = text.splitn(3, '/').map(KeyName::check);
    let mut next = || parts.next().transpose();
    match (next()?, next()?, next()?) {
        (Some(key), Some(name), replica) => {
            Ok(VolumeName { key, name, replica, previous_key: None })
        }
        _ => Err("write it as KEY/VOLUME, as `ratel sign` and `ratel keyserver volumes` do".into()),
    }
}

fn failure(cause: String) -> Failure {
    Failure::new(
        format_args!("cannot use the database: {cause}"),
        "check `database` in the server's file",
    )
}

pub fn list(file: &Path, options: &Listing) -> Result<u8, Failure> {
    let location = Rules::read(file, &mut Sources::default())?.database;
    let rows = if location.is_unused() {
        Ok(Vec::new())
    } else {
        Database::open(&location).and_then(|mut it| it.all())
    };
    let fields = rows.map_err(failure)?.into_iter().map(|Row { name, record, changed }| {
        let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(changed));
        (
            name,
            record.epoch,
            record.root.filter(|_| !record.has_root_of(&Record::MOVED)).map(|it| it.number),
            time.to_string(),
        )
    });
    if options.json {
        let all = fields.map(|(name, epoch, commit, time)| json!({ "name": name, "epoch": epoch, "commit": commit, "changed": time }));
        return print(&format!("{:#}", json!({ "version": 1, "volumes": Vec::from_iter(all) })));
    }
    let mut text = format!("{:>8}{:>14}  {:22}volume\n", "epoch", "commit", "changed");
    for (name, epoch, commit, time) in fields {
        text += &format!(
            "{epoch:8}{:>14}  {time:22}{name}\n",
            commit.map_or("none".into(), |it| it.to_string())
        );
    }
    print(&text)
}

/// `decide` gives the new root from the record as it stands. Any run that has the volume loses it.
fn change(
    rules: &Rules,
    volume: &VolumeName,
    decide: impl Fn(&Record) -> Result<Record, Failure>,
) -> Result<Record, Failure> {
    let mut database = Database::open(&rules.database).map_err(failure)?;
    loop {
        let old = database.look(volume).map_err(failure)?;
        if database.swap(volume, &old, &decide(&old)?, None).map_err(failure)?.is_some() {
            return Ok(old);
        }
    }
}

fn check_known(volume: &VolumeName, record: &Record) -> Result<(), Failure> {
    match record.epoch {
        0 => Err(Failure::new(
            format_args!("the server has no volume {volume}"),
            "`ratel keyserver volumes` lists those that it has, and `register` adds one",
        )),
        _ => Ok(()),
    }
}

fn read(
    file: &Path,
    Directory { named: Named { volume }, directory }: &Directory,
) -> Result<(Rules, History), Failure> {
    let rules = Rules::read(file, &mut Sources::default())?;
    let key = rules.keys.get(&volume.key).ok_or_else(|| {
        let known = Vec::from_iter(rules.keys.keys().map(String::as_str));
        Failure::new(
            format_args!("{} has no key {}", file.display(), quoted(&volume.key)),
            suggestion(&volume.key, &known)
                .unwrap_or("add it under [keys], or run `ratel keyserver release IMAGE`".into()),
        )
    })?;
    crypt::history_of(&master_key(key), directory).map(|history| (rules, history))
}

fn restored(history: &History) -> Record {
    Record { root: Some(history.newest()), restored_as: Some(key_file::random()), epoch: 0 }
}

pub fn register(file: &Path, options: &Directory) -> Result<u8, Failure> {
    let ((rules, history), volume) = (read(file, options)?, &options.named.volume);
    let old = change(&rules, volume, |old| {
        let cause = match old.check(Some(&history)) {
            // `ratel crypt` has changed a backup that was accepted, and knew nothing of that.
            Err(_)
                if old.restored_as.is_some() && old.root.is_some_and(|it| history.includes(it)) =>
            {
                return Ok(restored(&history));
            }
            Err(Stale::Behind(_)) => "is older than",
            Err(Stale::Diverged | Stale::Moved) => "does not descend from",
            // It may be a backup that has been accepted, whose old successors must stay out.
            _ if old.root == Some(history.newest()) => return Ok(*old),
            _ => return Ok(Record { root: Some(history.newest()), ..Record::default() }),
        };
        Err(Failure::new(
            format_args!("{} {cause} the server's root for {volume}", options.directory.display()),
            "change the latest copy instead; `ratel keyserver accept` gives up what this one lacks",
        ))
    })?;
    let news = if old.epoch == 0 { " is new to the server, and" } else { "" };
    print(&format!("The volume {volume}{news} is at commit {}.", history.newest().number))
}

pub fn accept(file: &Path, options: &Directory) -> Result<u8, Failure> {
    let ((rules, history), volume) = (read(file, options)?, &options.named.volume);
    let old = change(&rules, volume, |old| check_known(volume, old).map(|()| restored(&history)))?;
    let before =
        old.root.map(|it| format!(", in place of commit {}", it.number)).unwrap_or_default();
    print(&format!(
        "The volume {volume} is at commit {}{before}. No other copy opens.",
        history.newest().number
    ))
}

pub fn forget(file: &Path, Named { volume }: &Named) -> Result<u8, Failure> {
    let rules = Rules::read(file, &mut Sources::default())?;
    let dropped = Record { restored_as: Some(key_file::random()), ..Record::default() };
    change(&rules, volume, |old| check_known(volume, old).map(|()| dropped))?;
    print(&format!(
        "The volume {volume} has no root. Its next run takes whichever copy the host gives it."
    ))
}

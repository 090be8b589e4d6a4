//! A key server's file, and its decision on a request.

use super::database::Location;
use super::sources::Sources;
use super::verdict::{Enclave, Verdict};
use crate::attestation::advisories::{self, STATUSES, Source, UP_TO_DATE};
use crate::attestation::collateral::{self, Collateral};
use crate::attestation::expectation::Expectation;
use crate::attestation::genuine::{self, PlatformState};
use crate::attestation::{pccs::Pccs, quote::Quote};
use crate::config::hashes;
use crate::config::manifest::schema::KeyName;
use crate::config::settings_file::{SettingsFile, quoted, suggestion};
use crate::keys::key_file;
use crate::util::failure::{Failure, say};
use crate::util::whole_files;
use p256::pkcs8::DecodePrivateKey;
use ratel_secrets::SecretKey;
use ratel_secrets::key_server::{Denial, VolumeName};
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;
use toml::Spanned;
use zeroize::Zeroizing;

pub const WHAT: &str = "a key server's file; `ratel keyserver --new` writes one";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Schema {
    #[serde(rename = "version")]
    _version: u32,
    listen: Option<String>,
    private_key: Option<Spanned<PathBuf>>,
    database: Option<Spanned<String>>,
    collateral: Vec<Spanned<PathBuf>>,
    pccs: Option<Spanned<String>>,
    pccs_insecure: bool,
    keys: BTreeMap<KeyName, Spanned<PathBuf>>,
    release: Vec<Spanned<Release>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Release {
    keys: Vec<Spanned<String>>,
    mrenclave: Option<Spanned<String>>,
    mrsigner: Option<Spanned<String>>,
    product_id: Option<u16>,
    min_version: u16,
    replicas: Vec<KeyName>,
    allow_tcb: Vec<Spanned<String>>,
    allow_advisories: Vec<Spanned<String>>,
    allow_debug: bool,
    allow_simulated: bool,
}

pub struct Rules {
    pub listen: Option<String>,
    pub own_key: SecretKey,
    pub database: Location,
    /// They are read for each request, since they must be renewed every month.
    collateral: Vec<PathBuf>,
    pccs: Option<Pccs>,
    pub keys: BTreeMap<String, whole_files::Secret>,
    releases: Vec<Rule>,
}

/// `None` stands for a run that is no replica.
type Replicas = BTreeSet<Option<String>>;

struct Rule {
    keys: Vec<String>,
    replicas: Replicas,
    expectation: Expectation,
}

pub struct Grant {
    /// In the order of the request.
    pub keys: Zeroizing<Vec<Vec<u8>>>,
    pub enclave: Enclave,
    /// For each key.
    replicas: BTreeMap<String, Replicas>,
}

impl Grant {
    /// All replicas have the same volume if it is read-only.
    pub fn check(
        &self,
        VolumeName { key, replica, previous_key, .. }: &VolumeName,
        is_shared: bool,
    ) -> Result<(), Denial> {
        let key =
            previous_key.as_ref().filter(|it| !self.replicas.contains_key(*it)).unwrap_or(key);
        Err(Denial::Refused(match (self.replicas.get(key), replica) {
            (None, _) => format!("the key {} has not been released to this run", quoted(key)),
            (Some(_), None) if is_shared => return Ok(()),
            (Some(allowed), _) if allowed.contains(replica) => return Ok(()),
            (Some(_), None) => "the server's file has `replicas` for this image, so the run needs --replica with one of them".into(),
            (Some(_), Some(name)) => format!("{} is not among the `replicas` of this image", quoted(name)),
        }))
    }
}

impl Rules {
    pub fn read(path: &Path, sources: &mut Sources) -> Result<Self, Failure> {
        let file = SettingsFile::from_bytes(
            path,
            sources.read(path, WHAT)?.to_vec(),
            WHAT,
            "docs/reference/key-server.md",
        )?;
        let schema: Schema = file.parse()?;
        let beside = |line: &Spanned<PathBuf>| file.folder().join(line.get_ref());
        let line = schema.private_key.ok_or_else(|| file.lacks("private_key", "\"key.pem\""))?;
        let own_key =
            read_own_key(&beside(&line), sources).map_err(|failure| file.locate(&line, failure))?;
        let mut keys = BTreeMap::new();
        for (KeyName(name), line) in schema.keys {
            let path = beside(&line);
            let key =
                sources.read(&path, key_file::WHAT).and_then(|it| key_file::from_bytes(&path, &it));
            keys.insert(name, key.map_err(|failure| file.locate(&line, failure))?);
        }
        for line in &schema.collateral {
            collateral::read(&beside(line)).map_err(|failure| file.locate(line, failure))?;
        }
        if let (Some(line), false) = (&schema.pccs, schema.collateral.is_empty()) {
            return Err(file.error_at(
                line,
                "`pccs` and `collateral` exclude each other",
                "keep one",
            ));
        }
        let database = match &schema.database {
            Some(line) => Location::parse(line.get_ref(), file.folder())?,
            None => Location::Usual(path.with_extension("sqlite")),
        };
        let releases = schema.release.iter().map(|table| read_release(&file, table, &keys));
        Ok(Self {
            listen: schema.listen,
            own_key,
            database,
            collateral: schema.collateral.iter().map(beside).collect(),
            pccs: schema.pccs.map(|url| Pccs::new(url.get_ref(), schema.pccs_insecure)),
            releases: releases.collect::<Result<_, _>>()?,
            keys,
        })
    }

    pub fn read_to_serve(path: &Path, sources: &mut Sources) -> Result<Self, Failure> {
        Some(Self::read(path, sources)?).filter(|it| !it.releases.is_empty()).ok_or_else(|| {
            Failure::new(
                format_args!("{} releases no key", path.display()),
                "run `ratel keyserver release IMAGE`, or add a [[release]] table with `keys`, and `mrenclave` or `mrsigner`",
            )
        })
    }

    /// The quote must vouch for `data`. The peer hears the cause of a denial.
    pub fn decide(
        &self,
        quote: &[u8],
        data: [u8; 64],
        names: &[String],
        verdict: &mut Verdict,
    ) -> Result<Grant, Denial> {
        let quote = Quote::parse(quote)
            .map_err(|why| Denial::Refused(format!("there is no quote: {why}")))?;
        let platform = self.check_genuine(&quote)?;
        if quote.enclave.report_data != data {
            return Err(Denial::Refused("the quote was not made for this request".into()));
        }
        let mut grant = Grant {
            keys: Default::default(),
            enclave: Enclave::of(&quote),
            replicas: BTreeMap::new(),
        };
        (verdict.enclave, verdict.keys) = (Some(grant.enclave.clone()), names.into());
        for name in names {
            let replicas = self.judge(name, &quote, &platform).map_err(Denial::Refused)?;
            grant.keys.push(self.keys[name].to_vec());
            grant.replicas.insert(name.clone(), replicas);
        }
        Ok(grant)
    }

    fn judge(
        &self,
        key: &String,
        quote: &Quote,
        platform: &PlatformState,
    ) -> Result<Replicas, String> {
        let rules = self.releases.iter().filter(|rule| rule.keys.contains(key));
        let judged = Vec::from_iter(
            rules.map(|rule| (rule, rule.expectation.compare(quote, platform, Source::KeyServer))),
        );
        let shown = quoted(&key[..key.floor_char_boundary(100)]);
        match judged.iter().map(|(_, objections)| &objections[..]).min_by_key(|it| it.len()) {
            Some([]) => {
                let met = judged.iter().filter(|(_, objections)| objections.is_empty());
                Ok(met.flat_map(|(rule, _)| rule.replicas.clone()).collect())
            }
            Some(reasons) => {
                // The other remedies are worded for the options of `ratel verify`.
                let reasons = Vec::from_iter(reasons.iter().map(|it| match it.code {
                    "tcb-status" | "advisories" => {
                        format!("{} ({} in the server's file)", it.message, it.help)
                    }
                    _ => it.message.clone(),
                }));
                Err(format!("the key {shown}: {}", reasons.join("; ")))
            }
            None => Err(format!("the key {shown} is released to nobody")),
        }
    }

    fn check_genuine(&self, quote: &Quote) -> Result<PlatformState, Denial> {
        let all: Result<Vec<Collateral>, Failure> = match &self.pccs {
            Some(pccs) => pccs.collateral_for(quote).map(|fetched| vec![fetched]),
            None if self.collateral.is_empty() && quote.is_simulated() => {
                Ok(vec![collateral::simulated()])
            }
            None => self.collateral.iter().map(|path| collateral::read(path)).collect(),
        };
        let all = all.map_err(|failure| {
            say(failure.message);
            Denial::Unavailable("the server cannot get collateral; its log says why".into())
        })?;
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let verdicts = all.iter().map(|collateral| genuine::check(quote, collateral, now));
        // Of files for several platforms, the one for this platform counts.
        let best =
            verdicts.min_by_key(|it| it.as_ref().err().map(|it| it.code == "wrong-collateral"));
        let verdict =
            best.ok_or(Denial::Refused("the server has neither `collateral` nor `pccs`".into()))?;
        verdict.map_err(|reason| Denial::Refused(reason.message))
    }
}

fn read_own_key(path: &Path, sources: &mut Sources) -> Result<SecretKey, Failure> {
    const WHAT: &str = "a private key of P-256 in PEM, such as `ratel keyserver --new` writes";
    let pem = whole_files::pem_block(&sources.read(path, WHAT)?, "PRIVATE KEY");
    SecretKey::from_pkcs8_pem(&pem).or_else(|_| SecretKey::from_sec1_pem(&pem)).map_err(|_| {
        Failure::new(format_args!("{} is no such key", path.display()), format_args!("name {WHAT}"))
    })
}

fn read_release(
    file: &SettingsFile,
    table: &Spanned<Release>,
    keys: &BTreeMap<String, whole_files::Secret>,
) -> Result<Rule, Failure> {
    let release = table.get_ref();
    let hash = |line: &Option<Spanned<String>>| {
        let parse = |line: &Spanned<String>| {
            hashes::hash(line.get_ref())
                .map_err(|help| file.error_at(line, "this is no hash", help))
        };
        line.as_ref().map(parse).transpose()
    };
    let among =
        |lines: &[Spanned<String>], known: &[&str], what, is_same: fn(&str, &str) -> bool| {
            let check = |line: &Spanned<String>| match line.get_ref() {
                name if known.iter().any(|it| is_same(it, name)) => Ok(name.clone()),
                name => {
                    let choices = format!("the choices are: {}", known.join(", "));
                    Err(file.error_at(line, what, suggestion(name, known).unwrap_or(choices)))
                }
            };
            lines.iter().map(check).collect::<Result<Vec<_>, _>>()
        };
    let statuses = Vec::from_iter([UP_TO_DATE].into_iter().chain(STATUSES.map(|(name, _)| name)));
    let advisory = |line: &Spanned<String>| {
        advisories::parse(line.get_ref())
            .map_err(|help| file.error_at(line, "this is no advisory", help))
    };
    let expectation = Expectation {
        mrenclave: Vec::from_iter(hash(&release.mrenclave)?),
        mrsigner: hash(&release.mrsigner)?,
        product_id: release.product_id,
        min_version: release.min_version,
        report_data: None,
        allow_tcb: among(
            &release.allow_tcb,
            &statuses,
            "there is no such status",
            str::eq_ignore_ascii_case,
        )?,
        allow_advisory: release.allow_advisories.iter().map(advisory).collect::<Result<_, _>>()?,
        allow_debug: release.allow_debug,
        allow_simulated: release.allow_simulated,
    };
    let lacks_product = expectation.mrsigner.is_some() && expectation.product_id.is_none();
    if !expectation.names_an_enclave() || lacks_product || release.keys.is_empty() {
        return Err(file.error_at(
            table,
            "this does not say which enclave gets which keys",
            "give it `keys`, and either `mrenclave`, or `mrsigner` and `product_id`",
        ));
    }
    let known = Vec::from_iter(keys.keys().map(String::as_str));
    let named = release.replicas.iter().map(|name| Some(name.0.clone()));
    let replicas = named.chain(release.replicas.is_empty().then_some(None)).collect();
    Ok(Rule {
        keys: among(&release.keys, &known, "[keys] has no such key", str::eq)?,
        replicas,
        expectation,
    })
}

//! A key server's file, and its decision on a request.

use super::sources::Sources;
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
use ratel_secrets::exchange::{Reply, Request};
use ratel_secrets::{SecretKey, public_point};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;
use toml::Spanned;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Schema {
    #[serde(rename = "version")]
    _version: u32,
    listen: Option<String>,
    private_key: Option<Spanned<PathBuf>>,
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
    allow_tcb: Vec<Spanned<String>>,
    allow_advisories: Vec<Spanned<String>>,
    allow_debug: bool,
    allow_simulated: bool,
}

pub struct Rules {
    pub listen: Option<String>,
    own_key: SecretKey,
    /// They are read for each request, since they must be renewed every month.
    collateral: Vec<PathBuf>,
    pccs: Option<Pccs>,
    keys: BTreeMap<String, whole_files::Secret>,
    releases: Vec<(Vec<String>, Expectation)>,
}

impl Rules {
    pub fn read(path: &Path, sources: &mut Sources) -> Result<Self, Failure> {
        let what = "a key server's file; `ratel keyserver --new` writes one";
        let file = SettingsFile::from_bytes(
            path,
            sources.read(path, what)?.to_vec(),
            what,
            "docs/reference/attestation.md",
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
        } else if schema.release.is_empty() {
            return Err(Failure::new(
                format_args!("{} releases no key", path.display()),
                "add a [[release]] table with `keys`, and `mrenclave` or `mrsigner`",
            ));
        }
        let releases = schema.release.iter().map(|table| read_release(&file, table, &keys));
        Ok(Self {
            listen: schema.listen,
            own_key,
            collateral: schema.collateral.iter().map(beside).collect(),
            pccs: schema.pccs.map(|url| Pccs::new(url.get_ref(), schema.pccs_insecure)),
            releases: releases.collect::<Result<_, _>>()?,
            keys,
        })
    }

    /// With what was released, or else why not. The peer hears the latter too.
    pub fn decide(&self, request: &[u8]) -> Result<(Reply, String), String> {
        let request = Request::parse(request).ok_or("this is no request that the server knows")?;
        if request.server_key != public_point(&self.own_key) {
            return Err("the manifest pins the certificate of another server".into());
        }
        let quote =
            Quote::parse(&request.quote).map_err(|why| format!("there is no quote: {why}"))?;
        let platform = self.check_genuine(&quote)?;
        if quote.enclave.report_data != request.report_data() {
            return Err("the quote was not made for this request".into());
        }
        let mut keys = Vec::new();
        for name in &request.names {
            let releases = self.releases.iter().filter(|(names, _)| names.contains(name));
            let objections = releases
                .map(|(_, expectation)| expectation.compare(&quote, &platform, Source::KeyServer));
            let name_shown = quoted(&name[..name.floor_char_boundary(100)]);
            match objections.min_by_key(Vec::len).as_deref() {
                Some([]) => keys.push(&self.keys[name][..]),
                Some(reasons) => {
                    // The other remedies are worded for the options of `ratel verify`.
                    let reasons = Vec::from_iter(reasons.iter().map(|it| match it.code {
                        "tcb-status" | "advisories" => {
                            format!("{} ({} in the server's file)", it.message, it.help)
                        }
                        _ => it.message.clone(),
                    }));
                    return Err(format!("the key {name_shown}: {}", reasons.join("; ")));
                }
                None => return Err(format!("the key {name_shown} is released to nobody")),
            }
        }
        let reply = request.grant(&self.own_key, &keys, key_file::random());
        let (enclave, names) = (&quote.enclave, &request.names);
        let (mrenclave, version) = (hex::encode(enclave.mr_enclave), enclave.isv_svn);
        let what = format!("{names:?} to MRENCLAVE {mrenclave}, version {version}");
        Ok((reply.ok_or("the request's own key is malformed")?, what))
    }

    fn check_genuine(&self, quote: &Quote) -> Result<PlatformState, String> {
        let all: Result<Vec<Collateral>, Failure> = match &self.pccs {
            Some(pccs) => pccs.collateral_for(quote).map(|fetched| vec![fetched]),
            None if self.collateral.is_empty() && quote.is_simulated() => {
                Ok(vec![collateral::simulated()])
            }
            None => self.collateral.iter().map(|path| collateral::read(path)).collect(),
        };
        let all = all.map_err(|failure| {
            say(failure.message);
            "the server cannot get collateral; its log says why"
        })?;
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let verdicts = all.iter().map(|collateral| genuine::check(quote, collateral, now));
        // Of files for several platforms, the one for this platform counts.
        let best =
            verdicts.min_by_key(|it| it.as_ref().err().map(|it| it.code == "wrong-collateral"));
        let verdict = best.ok_or("the server has neither `collateral` nor `pccs`")?;
        verdict.map_err(|reason| reason.message)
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
) -> Result<(Vec<String>, Expectation), Failure> {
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
    Ok((among(&release.keys, &known, "[keys] has no such key", str::eq)?, expectation))
}

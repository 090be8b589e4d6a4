//! Which of Intel's advisories may apply to a platform, and with which status.

use super::Reason;
use super::genuine::PlatformState;

pub const UP_TO_DATE: &str = "UpToDate";
const NEEDS_HARDENING: &str = "SWHardeningNeeded";

/// The statuses that can be allowed, and what each says of the platform.
pub const STATUSES: [(&str, &str); 5] = [
    (NEEDS_HARDENING, "has flaws that the enclave's own code must work around"),
    ("ConfigurationNeeded", "needs a change of configuration"),
    (
        "ConfigurationAndSWHardeningNeeded",
        "needs a change of configuration, and has flaws that the enclave's own code must work around",
    ),
    ("OutOfDate", "lacks security updates"),
    ("OutOfDateConfigurationNeeded", "lacks security updates, and needs a change of configuration"),
];

/// The runtime reaches host memory only in aligned words. That is enough only with current microcode.
const MITIGATED: [&str; 2] = ["INTEL-SA-00615", "INTEL-SA-00657"];

/// Where the user says what to allow.
#[derive(Clone, Copy)]
pub enum Source {
    Options,
    KeyServer,
}

/// Gives the name as Intel spells it.
pub fn parse(text: &str) -> Result<String, &'static str> {
    let name = text.trim().to_ascii_uppercase();
    match name.strip_prefix("INTEL-SA-") {
        Some(number) if number.len() >= 5 && number.bytes().all(|it| it.is_ascii_digit()) => {
            Ok(name)
        }
        _ => Err("write an advisory's whole name, such as INTEL-SA-00334"),
    }
}

pub fn objections(
    platform: &PlatformState,
    [statuses, advisories]: [&[String]; 2],
    source: Source,
) -> Vec<Reason> {
    let remedy = |option: &str, key: &str, names: &[&str]| match source {
        Source::Options => format!("if you accept the risk, add {option} {}", names.join(",")),
        Source::KeyServer => format!("if you accept the risk, add {names:?} to `{key}`"),
    };
    let (status, mut reasons) = (&platform.status[..], Vec::new());
    let mut listed = Vec::from_iter(platform.advisories.iter().map(String::as_str));
    // Then its advisories say all that there is to say.
    let is_explained = status == NEEDS_HARDENING && !listed.is_empty();
    let is_allowed = statuses.iter().any(|it| it.eq_ignore_ascii_case(status));
    if status != UP_TO_DATE && !is_explained && !is_allowed {
        let meaning = STATUSES.iter().find(|(name, _)| *name == status).map(|(_, meaning)| meaning);
        reasons.push(Reason::new(
            "tcb-status",
            format!("Intel says that the platform {}", meaning.unwrap_or(&"is not up to date")),
            remedy("--allow-tcb", "allow_tcb", &[status]),
        ));
    }
    let is_mitigated = |name: &str| MITIGATED.contains(&name) && !status.starts_with("OutOfDate");
    listed.retain(|name| !is_mitigated(name) && !advisories.iter().any(|it| it == name));
    if !listed.is_empty() {
        let names = listed.join(", ");
        reasons.push(Reason::new(
            "advisories",
            format!("the platform has flaws that Ratel does not mitigate there: {names}"),
            remedy("--allow-advisory", "allow_advisories", &listed),
        ));
    }
    reasons
}

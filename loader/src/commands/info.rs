//! `ratel info`.

use super::run::default_backend;
use super::self_test::Results;
use crate::keys::user_keys;
use ratel_driver::{Finding, hardware_findings, simulator_findings};
use serde_json::{Value, json};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn report(as_json: bool, self_test: Option<&Results>) -> String {
    let (mut hardware, simulator) = (hardware_findings(), simulator_findings());
    hardware.push(ratel_host::quoting_finding());
    let backend = default_backend().to_string();
    let key = user_keys::debug_key_path().map(|path| path.display().to_string());
    if as_json {
        let mut report = json!({
            "version": VERSION,
            "dynamorio": ratel_dynamorio::VERSION,
            "default_backend": backend,
            "debug_key": key,
            "hardware": hardware.iter().map(finding_as_json).collect::<Value>(),
            "simulator": simulator.iter().map(finding_as_json).collect::<Value>(),
        });
        self_test.inspect(|results| report["self_test"] = results.as_json());
        return format!("{report:#}");
    }
    format!(
        "Ratel {VERSION}, with DynamoRIO {}\n\
         Default backend: {backend}\n\
         Debug key: {}\n\n\
         Hardware (--backend sgx)\n{}\n\
         Simulator (--backend sim), which protects nothing\n{}{}",
        ratel_dynamorio::VERSION,
        key.as_deref().unwrap_or("a new one for each run; set HOME or XDG_STATE_HOME to keep one"),
        hardware.iter().map(finding_as_text).collect::<String>(),
        simulator.iter().map(finding_as_text).collect::<String>(),
        self_test.map(Results::as_text).unwrap_or_default(),
    )
}

fn finding_as_json(finding: &Finding) -> Value {
    json!({
        "name": finding.name,
        "description": finding.description,
        "ok": finding.ok,
        "remedy": finding.remedy,
    })
}

fn finding_as_text(Finding { name, description, ok, remedy }: &Finding) -> String {
    let help = remedy.as_ref().map(|remedy| format!("       help: {remedy}\n")).unwrap_or_default();
    format!("  {:<3}  {name}: {description}\n{help}", if *ok { "yes" } else { "no" })
}

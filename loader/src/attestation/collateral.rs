//! Files of collateral: Intel's revocation lists, and its signed statement on each platform's state.
//! They have the JSON form of the `dcap-qvl` crate, and a version if Ratel wrote them.

use crate::util::failure::Failure;
use crate::util::whole_files;
use serde_json::Value;
use std::fs;
use std::path::Path;

pub use dcap_qvl::QuoteCollateralV3 as Collateral;

const VERSION: u64 = 1;
const WHAT: &str = "a file of collateral in UTF-8, such as --save-collateral writes";

pub fn simulated() -> Collateral {
    serde_json::from_value(ratel_driver::simulated_collateral()).expect("it has that form")
}

pub fn read(path: &Path) -> Result<Collateral, Failure> {
    let (bytes, path) = (whole_files::read(path, WHAT)?, path.display());
    let malformed = |error| {
        Failure::new(format_args!("{path} is no collateral: {error}"), format_args!("name {WHAT}"))
    };
    let fields: Value = serde_json::from_slice(&bytes).map_err(malformed)?;
    if let Some(version) = fields.get("version").filter(|version| **version != VERSION) {
        return Err(Failure::new(
            format_args!("{path} has version {version}, and this Ratel reads version {VERSION}"),
            "use a newer Ratel, or fetch the collateral again with --pccs",
        ));
    }
    serde_json::from_value(fields).map_err(malformed)
}

pub fn write(path: &Path, collateral: &Collateral) -> Result<(), Failure> {
    let mut fields = serde_json::to_value(collateral).expect("it holds only strings");
    fields["version"] = VERSION.into();
    fs::write(path, format!("{fields:#}\n")).map_err(|error| {
        Failure::new(
            format_args!("cannot write {}: {error}", path.display()),
            "choose another file for --save-collateral",
        )
    })
}

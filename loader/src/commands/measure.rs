//! `ratel measure`.

use super::print;
use crate::gramine;
use crate::image::image_file::{self, ImageFile};
use crate::image::known_runtime;
use crate::image::manifest::{self, Source};
use crate::keys::signing::{self, SigningKey};
use crate::keys::user_keys;
use crate::util::failure::Failure;
use clap::Args;
use serde_json::{Value, json};
use sgx_isa::Sigstruct;
use std::path::PathBuf;

#[derive(Args)]
pub struct Options {
    /// An image, or a manifest to measure as `ratel sign` would
    #[arg(value_name = "IMAGE", default_value = manifest::USUAL_NAME)]
    file: PathBuf,
    /// For a manifest: the key whose MRSIGNER to print
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<u8, Failure> {
    let path = &options.file;
    if let Some(sigstruct) = gramine::sigstruct_at(path) {
        return print(&match options.json {
            true => format!("{:#}", identity_as_json(&sigstruct)),
            false => {
                aligned(&identity(&sigstruct))
                    + "\nThis is a SIGSTRUCT, such as Gramine's signer writes, and no image of Ratel's."
            }
        });
    } else if !image_file::is_at(path) {
        let source = Source::read(path)?;
        let key = options.key.as_deref().map(SigningKey::read).transpose()?;
        let left_out =
            Vec::from_iter(options.key.clone().into_iter().chain(user_keys::signing_key_path()));
        let compiled = source.compile(&Vec::from_iter(left_out.iter().map(PathBuf::as_path)))?;
        let sigstruct =
            key.into_iter().fold(compiled.image.sigstruct.clone(), |it, key| key.sign(it));
        return print(&report(&ImageFile { sigstruct, ..compiled.image }, options.json));
    }
    let image = ImageFile::read(path)?;
    let (what, help) = match options.key {
        Some(_) => ("has its signer already", "leave out --key"),
        None if !image.enclave.matches(&image.sigstruct) => {
            ("was changed after it was signed", "copy it again, or sign again")
        }
        None => return print(&report(&image, options.json)),
    };
    Err(Failure::new(format_args!("the image {} {what}", path.display()), help))
}

fn policy_digest(image: &ImageFile) -> Option<String> {
    image.enclave.policy().map(|bundle| hex::encode(bundle.policy.digest()))
}

fn identity_as_json(sigstruct: &Sigstruct) -> Value {
    json!({
        "version": 1,
        "mrenclave": hex::encode(sigstruct.enclavehash),
        "mrsigner": signing::mrsigner(sigstruct).map(hex::encode),
        "product_id": sigstruct.isvprodid,
        "security_version": sigstruct.isvsvn,
        "debug": signing::is_debug(sigstruct),
    })
}

pub fn as_json(image: &ImageFile) -> Value {
    let mut report = identity_as_json(&image.sigstruct);
    report["aex_notify"] = image.enclave.config.has_aex_notify().into();
    (report["stock"], report["policy"]) =
        (known_runtime::has_known_runtime(image).into(), policy_digest(image).into());
    report
}

fn identity(sigstruct: &Sigstruct) -> [(&'static str, String); 5] {
    [
        ("MRENCLAVE", hex::encode(sigstruct.enclavehash)),
        ("MRSIGNER", signing::mrsigner(sigstruct).map_or("none yet".into(), hex::encode)),
        ("product id", sigstruct.isvprodid.to_string()),
        ("security version", sigstruct.isvsvn.to_string()),
        ("debug", if signing::is_debug(sigstruct) { "yes" } else { "no" }.into()),
    ]
}

fn aligned(lines: &[(&str, String)]) -> String {
    lines.iter().map(|(name, value)| format!("{name:18}{value}\n")).collect()
}

pub fn report(image: &ImageFile, as_json: bool) -> String {
    if as_json {
        return format!("{:#}", self::as_json(image));
    }
    let runtime = match known_runtime::has_known_runtime(image) {
        true => "yes",
        false if image.enclave.config.clients.size() > 0 => "no: it has a client",
        false => "no: it was altered, or is from another build of Ratel",
    };
    let rest = [
        ("AEX-Notify", if image.enclave.config.has_aex_notify() { "yes" } else { "no" }.into()),
        ("stock runtime", runtime.into()),
        ("policy", policy_digest(image).unwrap_or("none".into())),
    ];
    aligned(&identity(&image.sigstruct)) + &aligned(&rest)
}

//! The commands that write a key server's file.

use super::rules::{Rules, WHAT};
use super::sources::Sources;
use crate::commands::print;
use crate::config::manifest::schema::KeyName;
use crate::config::settings_file::{LARGEST_MIB, quoted};
use crate::image::image_file::ImageFile;
use crate::keys::{key_file, signing};
use crate::util::failure::Failure;
use crate::util::whole_files::{self, Output, cannot_write};
use clap::Args;
use p256::pkcs8::{EncodePrivateKey, LineEnding};
use ratel_secrets::{certificate, new_key, public_point};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use toml_edit::{Array, ArrayOfTables, DocumentMut, Item, Table, Value, value};

#[derive(Args)]
pub struct Release {
    image: PathBuf,
    /// The names that runs of it may give to --replica, in place of any that were listed
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = KeyName::check)]
    replicas: Vec<String>,
    /// Release the keys on the simulator too, which keeps no secret
    #[arg(long)]
    allow_simulated: bool,
    /// Release them to a debug enclave, whose memory the host can read
    #[arg(long)]
    allow_debug: bool,
}

pub fn create(path: &Path) -> Result<u8, Failure> {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let [key_name, certificate_name] = ["key", "certificate"].map(|it| format!("{stem}-{it}.pem"));
    let rules = include_str!("template.toml").replace("PRIVATE_KEY", &quoted(&key_name));
    let key = new_key(key_file::random);
    let pem = key.to_pkcs8_pem(LineEnding::LF).expect("a valid key has an encoding");
    let certificate_path = path.with_file_name(certificate_name);
    let files = [
        (path, whole_files::ORDINARY, rules.as_bytes()),
        (&path.with_file_name(key_name), whole_files::SECRET, pem.as_bytes()),
        (&certificate_path, whole_files::ORDINARY, &certificate::certificate_file(&key, &[], &[])),
    ];
    if let Some((path, ..)) = files.iter().find(|(path, ..)| path.symlink_metadata().is_ok()) {
        return Err(cannot_write(path)(io::ErrorKind::AlreadyExists.into()));
    }
    for (path, mode, bytes) in files {
        whole_files::create(path, mode, bytes).map_err(cannot_write(path))?;
    }
    print(&format!(
        "Wrote {}. Give these options to `ratel init`, and then the image to `ratel keyserver release`:\n\
         --key-server HOST:PORT --key-server-certificate {} --encrypt DIRECTORY=KEY",
        path.display(),
        certificate_path.display()
    ))
}

/// Adds a table for the image's signer and product, or brings the one that is there up to date.
pub fn release(path: &Path, options: &Release) -> Result<u8, Failure> {
    let (rules, image) =
        (Rules::read(path, &mut Sources::default())?, ImageFile::read(&options.image)?);
    let refuse =
        |what, help| Failure::new(format_args!("{} {what}", options.image.display()), help);
    let (server, sigstruct) =
        (image.enclave.manifest().and_then(|it| it.key_server), &image.sigstruct);
    let server = server.ok_or_else(|| {
        refuse("needs no key from a server", "give `ratel init` the option --key-server")
    })?;
    let signer = hex::encode(
        signing::mrsigner(sigstruct)
            .ok_or_else(|| refuse("has no signature yet", "sign it first"))?,
    );
    if server.public_key != public_point(&rules.own_key) {
        return Err(refuse(
            "pins the certificate of another server",
            "check --file, or sign again",
        ));
    } else if signing::is_debug(sigstruct) && !options.allow_debug {
        return Err(refuse(
            "is a debug image, so the host could read its keys",
            "sign it without `debug`, or add --allow-debug",
        ));
    }
    let text = whole_files::read_up_to(path, WHAT, LARGEST_MIB)?;
    let mut document: DocumentMut = String::from_utf8_lossy(&text)
        .trim_start_matches('\u{feff}')
        .parse()
        .map_err(Failure::plain)?;
    let mut said = String::new();
    for name in server.names.iter().filter(|name| !rules.keys.contains_key(*name)) {
        let file = format!("{}.key", KeyName::check(name).map_err(Failure::plain)?);
        if !path.with_file_name(&file).exists() {
            key_file::create(&path.with_file_name(&file))?;
            said +=
                &format!("Wrote the new key {file}. Keep a copy: without it, the data is lost.\n");
        }
        key_file::read(&path.with_file_name(&file))?;
        document.entry("keys").or_insert(Table::new().into())[name] = value(file);
    }
    let releases = document.remove("release").and_then(|it| it.into_array_of_tables().ok());
    let mut releases: ArrayOfTables = releases.unwrap_or_default();
    let is_its = |table: &Table| {
        table
            .get("mrsigner")
            .and_then(Item::as_str)
            .is_some_and(|it| it.eq_ignore_ascii_case(&signer))
            && table.get("product_id").and_then(Item::as_integer)
                == Some(sigstruct.isvprodid.into())
            && !table.contains_key("mrenclave")
    };
    if !releases.iter().any(is_its) {
        let identity =
            [("mrsigner", value(&signer)), ("product_id", value(i64::from(sigstruct.isvprodid)))];
        releases.push(Table::from_iter(identity));
    }
    for table in releases.iter_mut().filter(|it| is_its(it)) {
        said += &update(table, &server.names, sigstruct.isvsvn.into(), options);
    }
    document["release"] = releases.into();
    // It may hold the database's password.
    let write = || {
        let output = Output::open(path)?;
        output.file().set_permissions(path.metadata()?.permissions())?;
        output.file().write_all(document.to_string().as_bytes()).and_then(|()| output.finish())
    };
    write().map_err(cannot_write(path))?;
    print(&said)
}

/// Says what the table allows from now on.
fn update(table: &mut Table, keys: &[String], version: i64, options: &Release) -> String {
    add_names(table, "keys", keys);
    // An image that is older than the table must not lower its bar.
    let least = table.get("min_version").and_then(Item::as_integer).unwrap_or(0).max(version);
    let decor = table.get("min_version").and_then(Item::as_value).map(|it| it.decor().clone());
    let mut bar = Value::from(least);
    *bar.decor_mut() = decor.unwrap_or_default();
    table["min_version"] = bar.into();
    (!options.replicas.is_empty()).then(|| table.remove("replicas"));
    add_names(table, "replicas", &options.replicas);
    for (key, is_given) in
        [("allow_simulated", options.allow_simulated), ("allow_debug", options.allow_debug)]
    {
        is_given.then(|| table[key] = value(true));
    }
    let lines =
        table.iter().map(|(key, value)| format!("  {key} = {}\n", value.to_string().trim()));
    format!("This rule holds for the image:\n{}", String::from_iter(lines))
}

fn add_names(table: &mut Table, key: &str, names: &[String]) {
    for name in names {
        let list = table
            .entry(key)
            .or_insert(value(Array::new()))
            .as_array_mut()
            .expect("the file has been read");
        if !list.iter().any(|it| it.as_str() == Some(name)) {
            list.push(name);
        }
    }
}

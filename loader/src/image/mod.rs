//! Lays out and measures an enclave, and reads and writes it as a signed image.

pub mod clients;
pub mod code;
pub mod comparison;
pub mod confinement;
pub mod elf;
pub mod enclave;
pub mod image_file;
pub mod known_runtime;
pub mod layout;
pub mod linking;
pub mod manifest;
pub mod parts;
pub mod scan;
pub mod settings;
pub mod translator_options;
pub mod upgrade;

//! Lays out and measures an enclave, and reads and writes it as a signed image.

pub mod clients;
pub mod code;
pub mod comparison;
pub mod confinement;
pub mod container_output;
pub mod container_volumes;
pub mod elf;
pub mod enclave;
pub mod image_file;
pub mod known_runtime;
pub mod layout;
pub mod linking;
pub mod manifest;
pub mod parts;
mod pieces;
pub mod scan;
mod segments;
pub mod settings;
pub mod translator_options;
pub mod upgrade;

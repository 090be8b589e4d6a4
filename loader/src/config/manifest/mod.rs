//! A manifest as it is written. `image::manifest` turns it into an image.

pub mod exposure;
pub mod pattern;
pub mod schema;

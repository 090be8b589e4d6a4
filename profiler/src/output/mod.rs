//! The forms of a report.

mod charts;
pub mod diff;
pub mod html;
pub mod json;
pub mod summary;
pub mod trace;

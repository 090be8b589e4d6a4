//! The forms of a report.

mod charts;
pub mod diff;
mod flame_graph;
pub mod html;
pub mod json;
pub mod summary;
pub mod trace;

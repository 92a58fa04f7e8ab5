//! The project's own layout and pages.

pub mod layers;
pub mod manual;
pub mod reference;
mod threat_model;

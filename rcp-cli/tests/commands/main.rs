//! `rcp-bench`, `rcp-cat` and `rcp-ctl`, run as their users run them, on hosts of the lab.

mod bench;
mod cat;
mod ctl;
mod demo;
mod doctor;
mod errors;
mod privileges;
mod stat;
mod support;

//! When a runtime gets the links, and when it loses them.

use std::sync::Arc;

use crate::driver::reactor_choice::{Reactor, ReactorChoice};

struct Current;

impl Reactor for Current {
    fn is_current(&self) -> bool {
        true
    }
}

#[test]
fn a_runtime_has_the_links_only_while_its_tasks_keep_sleeping() {
    let mut choice = ReactorChoice::default();
    choice.offer(|| Arc::new(|| None));
    for _ in 0..100 {
        assert!(choice.on_unwatched_sleep().is_none() && !choice.on_frames());
    }
    assert_eq!((1..100).find(|_| choice.on_unwatched_sleep().is_some()), Some(16));

    choice.replace(Some(Arc::new(Current)));
    for _ in 0..100 {
        assert!(!choice.on_frames());
        choice.on_watched_sleep();
    }
    assert_eq!((1..100).find(|_| choice.on_frames()), Some(16));
}

//! `VecDeque::pop_front_if`, which needs a later Rust than this crate does.

use std::collections::VecDeque;

#[inline(always)]
pub(super) fn pop_front_if<T>(
    queue: &mut VecDeque<T>,
    is_due: impl FnOnce(&T) -> bool,
) -> Option<T> {
    queue.front().is_some_and(is_due).then(|| queue.pop_front())?
}

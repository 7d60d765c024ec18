//! Telling the sender how far this node has come, and taking the route that it answers with.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::info;

use super::Node;
use super::inflow::{RackListener, Subscription};
use crate::cast::control::ControlStream;
use crate::cast::protocol::{Parent, Position, RackId, RackRole, Route};
use crate::cast::relay::{Marks, RackFeed, rack_group};

const REPORT_INTERVAL: Duration = Duration::from_millis(100);
/// The same while the parent is not known.
const FIRST_REPORT_INTERVAL: Duration = Duration::from_millis(5);
/// A fast node reports so often for each history's worth, so that the sender's window keeps moving.
const REPORTS_PER_HISTORY: u64 = 32;
/// A parent that cannot be reached for this long never will be, as behind a firewall.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) fn run(node: &Arc<Node>, control: &ControlStream) -> Result<()> {
    let (log, mut links) = (&node.feeds.log, Links::new(node));
    let step = log.history() / REPORTS_PER_HISTORY;
    while !log.is_closed() {
        let position = links.position();
        control.send(&position)?;
        let (route, _): (Route, _) = control.recv()?;
        let interval =
            if route.parent == Parent::Unknown { FIRST_REPORT_INTERVAL } else { REPORT_INTERVAL };
        links.follow(route)?;
        thread::sleep(node.terms.report_gap);
        let has_news =
            move |it: Marks| it.consumed >= position.consumed + step && it.end > position.consumed;
        log.wait(Some(interval), has_news);
    }
    Ok(())
}

enum RackLink {
    Head(#[expect(dead_code, reason = "it feeds until it is dropped")] RackFeed),
    Member(RackListener),
}

/// The ways by which the pass comes, and by which it goes to a rack.
struct Links<'a> {
    node: &'a Arc<Node>,
    parent: Parent,
    subscription: Option<Subscription>,
    /// Since when it has wanted this parent's stream in vain.
    cut_off_since: Option<Instant>,
    rack: Option<((RackId, RackRole), RackLink)>,
}

impl<'a> Links<'a> {
    fn new(node: &'a Arc<Node>) -> Self {
        Self { node, parent: Parent::Unknown, subscription: None, cut_off_since: None, rack: None }
    }

    fn position(&self) -> Position {
        let Marks { consumed, end, .. } = self.node.feeds.log.marks();
        let is_cut_off = self.cut_off_since.is_some_and(|since| since.elapsed() > CONNECT_TIMEOUT);
        Position {
            received: end,
            consumed: consumed.min(end),
            needs_sender: is_cut_off || self.node.distrusts_relays.load(Relaxed),
            hears_rack: self.hears_rack(),
        }
    }

    fn hears_rack(&self) -> bool {
        matches!(&self.rack, Some((_, RackLink::Member(listener))) if listener.is_hearing())
    }

    fn follow(&mut self, mut route: Route) -> Result<()> {
        let node = self.node;
        if node.distrusts_relays.load(Relaxed) {
            (route.parent, route.rack) = (Parent::Sender, None);
        }
        node.feeds.log.keep_from(route.keep_from);
        if node.feeds.log.marks().end < route.start {
            info!("what this node has missed will be fetched afterwards");
            node.feeds.log.restart(route.start);
            self.subscription = None;
        }
        self.rack.take_if(|(role, _)| Some(*role) != route.rack);
        if let (None, Some((rack, role))) = (&self.rack, route.rack) {
            let group = rack_group(node.transfer, rack);
            let link = match role {
                RackRole::Head => RackLink::Head(node.feeds.to_rack(group, &node.config)?),
                RackRole::Member => RackLink::Member(RackListener::start(node, group)?),
            };
            self.rack = Some(((rack, role), link));
        }

        let wanted = if self.hears_rack() { Parent::Unknown } else { route.parent };
        if wanted != self.parent {
            info!("the pass now comes from {wanted:?}");
            (self.parent, self.subscription, self.cut_off_since) = (wanted, None, None);
        }
        let parent = match &self.parent {
            Parent::Sender => node.sender,
            Parent::Relay(address) => address.parse()?,
            Parent::Unknown => return Ok(()),
        };
        let is_open = self.subscription.as_ref().is_some_and(Subscription::is_open);
        self.cut_off_since = (!is_open).then(|| self.cut_off_since.unwrap_or_else(Instant::now));
        if self.subscription.as_ref().is_none_or(Subscription::has_ended) {
            self.subscription = Some(Subscription::start(node, parent)?);
        }
        Ok(())
    }
}

//! Gives arbitrary bytes to each reader of what peers send. None may panic, or accept what a
//! receiver must not act on.

use std::path::Component;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;

use super::batch::Batch;
use super::exclude::Excludes;
use super::manifest::Manifest;
use super::pieces::{Layout, PIECE_BYTES};
use super::protocol::{
    Notice, Particulars, Position, RackId, Reply, Request, Route, Ticket, TransferId,
};
use super::recv::gaps::Gaps;
use super::recv::store::Sink;
use super::relay::{self, FRAME_HEAD_BYTES, Log};
use super::send::chain::plan::{Plan, Standing};
use super::{acl, xattrs};

const TRANSFER: TransferId = TransferId([1; 32]);
/// Larger layouts only cost time.
const MAX_PIECES: usize = 4096;

/// The first byte chooses the reader.
pub fn peer_input(bytes: &[u8]) {
    let Some((choice, bytes)) = bytes.split_first() else { return };
    match choice % 5 {
        0 => _ = transfer(bytes),
        1 => messages(bytes),
        2 => _ = batch(bytes, |_| ()),
        3 => log(bytes),
        _ => reports(bytes),
    }
}

/// A manifest, and then a batch for it.
fn transfer(bytes: &[u8]) -> Result<()> {
    let manifest = Manifest::decode(bytes)?;
    let excludes = manifest.deletion.as_ref().map(|it| Excludes::new(&it.excludes)).transpose()?;
    for (id, entry) in manifest.iter() {
        let path = manifest.path(id);
        assert!(path.components().all(|step| matches!(step, Component::Normal(_))), "{path:?}");
        excludes.as_ref().map(|it| it.matches(|| path, true));
        for xattrs::Xattr { value, .. } in manifest.xattrs(id) {
            _ = (acl::posix_limit(&value), acl::nfs4_limit(&value, entry.attributes.mode));
        }
    }
    manifest.left_out().for_each(|it| _ = manifest.path_in(it.parent, &it.name));
    let layout = Layout::of(&manifest)?;
    if layout.count() <= MAX_PIECES {
        assert_eq!(layout.bytes_of(0..layout.count()), layout.total_bytes());
        let (_, rest) = postcard::take_from_bytes::<Manifest>(bytes)?;
        batch(rest, |batch| {
            _ = Gaps::new(&layout, !layout.no_pieces(), Default::default(), &mut Discard)
                .take(batch)
        })?;
    }
    Ok(())
}

fn messages(bytes: &[u8]) {
    _ = Notice::decode(bytes);
    _ = postcard::from_bytes::<Request>(bytes);
    _ = postcard::from_bytes::<Reply>(bytes);
    _ = postcard::from_bytes::<Route>(bytes);
    _ = postcard::from_bytes::<Particulars>(bytes);
    if let Some((head, batch)) = bytes.split_at_checked(FRAME_HEAD_BYTES) {
        assert!(relay::batch_len(head).is_none() || !relay::verify(&[9; 32], 0, head, batch));
    }
}

/// The hash is made right, as a peer could.
fn batch(body: &[u8], take: impl FnOnce(Batch)) -> Result<()> {
    let encoded = [body, blake3::keyed_hash(&TRANSFER.0, body).as_bytes()].concat();
    if let Some(batch) = Batch::verify(TRANSFER, &encoded, &mut Default::default())? {
        assert!(batch.data.len() <= PIECE_BYTES.max(body.len()));
        take(batch);
    }
    Ok(())
}

/// A rack's messages.
fn log(bytes: &[u8]) {
    let log = Log::new(16);
    for message in bytes.split(|byte| *byte == 0xff) {
        if let Some((offset, part)) = relay::parse_part(Bytes::copy_from_slice(message)) {
            log.append(offset, &part);
            let marks = log.marks();
            assert!((marks.start..marks.end).all(|offset| log.read(offset).is_some()));
        }
    }
}

/// What nodes tell the sender of their positions, as time passes and some of them go.
fn reports(mut bytes: &[u8]) {
    const NODES: u32 = 6;
    let mut now = Instant::now();
    let mut plan = Plan::new(now, NODES as usize, bytes.len().is_multiple_of(2).then_some(1 << 30));
    (0..NODES).for_each(|node| plan.add(now, Ticket(node), Standing::Sound, None));
    while let Ok(((node, step, position), rest)) =
        postcard::take_from_bytes::<(u8, u8, Position)>(bytes)
    {
        let ticket = Ticket(u32::from(node) % NODES);
        match step {
            0 => plan.remove(ticket),
            1..4 => plan.assign_rack(ticket, RackId(step.into())),
            _ => plan.on_batch(u64::from(step) << 16),
        }
        (now, bytes) = (now + Duration::from_millis(step.into()), rest);
        let place = plan.on_report(now, ticket, position);
        assert!(place.is_none_or(|place| place.parent != Some(ticket)));
        plan.review(now);
        _ = (plan.is_window_full(), plan.is_needed(ticket));
    }
}

struct Discard;

impl Sink for Discard {
    const IS_SEQUENTIAL: bool = false;

    fn write_at(&mut self, _offset: u64, data: &[u8]) -> Result<()> {
        assert!((1..=PIECE_BYTES).contains(&data.len()));
        Ok(())
    }

    fn close(&mut self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cast::manifest::tests::{entry, file, manifest};
    use crate::cast::manifest::{Deletion, Kind};

    #[test]
    fn damaged_input_never_panics() {
        let mut tree = manifest([
            entry(None, "top", Kind::Folder),
            entry(Some(0), "file", file(9, &[(2, 5)])),
            entry(Some(0), "link", Kind::Symlink("file".into())),
        ]);
        tree.deletion = Some(Deletion { excludes: vec!["*.{a,b}".into()], ..Deletion::default() });
        let batch =
            postcard::to_stdvec(&(1_u8, vec![0_usize, 1], None::<u64>, false, *b"abcdef")).unwrap();
        let report = |at: u8| (at, 200_u8, Position { received: 1 << 24, ..Position::default() });
        let reports = (0..40).flat_map(|at| postcard::to_stdvec(&report(at)).unwrap());
        let samples = [
            [tree.encode().unwrap(), batch.clone()].concat(),
            postcard::to_stdvec(&Request::Fetch((0..80).collect())).unwrap(),
            batch,
            [&[0; 8][..], b"abc\xff\x02\0\0\0\0\0\0\0cd"].concat(),
            reports.collect(),
        ];
        assert!(transfer(&samples[0]).is_ok());
        for seed in 0..20_000 {
            let (mut rng, choice) = (fastrand::Rng::with_seed(seed), seed as usize % samples.len());
            let mut bytes = samples[choice].clone();
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(..bytes.len());
                bytes[at] = if rng.bool() { rng.u8(..) } else { rng.u8(..4) };
            }
            let input = [&[choice as u8], &bytes[..]].concat();
            assert!(std::panic::catch_unwind(|| peer_input(&input)).is_ok(), "seed {seed}");
        }
    }
}

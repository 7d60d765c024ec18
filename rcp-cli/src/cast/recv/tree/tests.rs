//! Whole transfers into a folder, with the sender's files read directly in place of a network.

use std::cell::RefCell;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::SystemTime;

use anyhow::{Result, anyhow};
use tempfile::TempDir;

use super::Tree;
use super::syncer::FEW_ENTRIES;
use crate::cast::args::{Privileges, Selection};
use crate::cast::batch::Batch;
use crate::cast::manifest::Manifest;
use crate::cast::pieces::{PIECE_BYTES, PieceSet};
use crate::cast::protocol::{Digest, TransferId};
use crate::cast::recv::compare::{Comparison, DigestPeer};
use crate::cast::recv::store::Store;
use crate::cast::send::scanner;
use crate::cast::send::source::Source;

const TRANSFER: TransferId = TransferId([7; 32]);

struct Offer {
    source: Source,
    manifest: Manifest,
    announced: RefCell<Vec<Digest>>,
}

impl DigestPeer for Offer {
    fn announce(&self, numbers: &[usize]) -> Result<()> {
        self.announced.replace(self.source.reader().digests(numbers)?);
        Ok(())
    }

    fn compare(&self, digests: Vec<Option<Digest>>) -> Result<Vec<bool>> {
        Ok(self.announced.take().into_iter().zip(digests).map(|(a, b)| Some(a) == b).collect())
    }
}

impl Offer {
    fn of(path: &Path) -> Self {
        Self::with(path, &Selection { keep_links: true, ..Selection::default() })
    }

    fn with(path: &Path, selection: &Selection) -> Self {
        let source = Source::new(scanner::scan(&[path.to_owned()], selection).unwrap()).unwrap();
        let manifest = Manifest::decode(&source.encoded_manifest).unwrap();
        Self { source, manifest, announced: RefCell::default() }
    }

    fn plan<'a>(&'a self, dir: &'a Path) -> Result<(Tree<'a>, PieceSet)> {
        let comparison = Comparison { layout: &self.source.layout, peer: self };
        Tree::plan(dir, "node", &self.manifest, Privileges::default(), comparison)
    }

    fn write(&self, tree: &mut Tree, numbers: impl Iterator<Item = usize>) {
        tree.begin().unwrap();
        for number in numbers {
            let encoded = self.source.reader().batch(TRANSFER, &[number], None).unwrap().bytes;
            let data =
                Batch::verify(TRANSFER, &encoded, &mut Default::default()).unwrap().unwrap().data;
            tree.write(self.source.layout.piece(number), &data).unwrap();
        }
    }

    /// Returns how many pieces had to be sent.
    fn deliver(&self, dir: &Path) -> Result<usize> {
        let (mut tree, lacking) = self.plan(dir)?;
        self.write(&mut tree, lacking.iter_ones().rev());
        tree.finish().map(|_| lacking.count_ones())
    }

    fn interrupt(&self, dir: &Path, after: &[usize]) {
        let (mut tree, _) = self.plan(dir).unwrap();
        self.write(&mut tree, after.iter().copied());
        tree.abandon(&anyhow!("the sender died"));
    }
}

/// A source tree `from/top`, a destination `to`, and a folder `outside` that must never change.
struct Places {
    _all: TempDir,
    top: PathBuf,
    to: PathBuf,
    outside: PathBuf,
}

fn places() -> Places {
    let all = tempfile::tempdir().unwrap();
    let [top, to, outside] = ["from/top", "to", "outside"].map(|name| all.path().join(name));
    [&top, &to, &outside].iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    Places { _all: all, top, to, outside }
}

fn noise(seed: u8, pieces: usize) -> Vec<u8> {
    let mut bytes = vec![0; pieces * PIECE_BYTES];
    blake3::Hasher::new().update(&[seed]).finalize_xof().fill(&mut bytes);
    bytes
}

fn names(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|child| child.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}

fn mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o7777
}

fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[test]
fn content_decides_what_is_sent_whatever_sizes_and_times_say() {
    let Places { top, to, .. } = &places();
    for (name, text) in [("same", "one"), ("touched", "two"), ("forged", "six")] {
        fs::write(top.join(name), text).unwrap();
    }
    assert_eq!(Offer::of(top).deliver(to).unwrap(), 3);

    File::open(top.join("touched")).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let forged = File::options().write(true).open(to.join("top/forged")).unwrap();
    let time = forged.metadata().unwrap().modified().unwrap();
    forged.write_all_at(b"ten", 0).and_then(|()| forged.set_modified(time)).unwrap();
    fs::write(to.join("top/extra"), "mine").unwrap();

    assert_eq!(Offer::of(top).deliver(to).unwrap(), 1);
    assert_eq!(fs::read(to.join("top/forged")).unwrap(), b"six");
    assert_eq!(fs::metadata(to.join("top/touched")).unwrap().mtime(), 0);
    assert_eq!(names(&to.join("top")), ["extra", "forged", "same", "touched"]);
}

#[test]
fn data_where_the_source_has_a_hole_is_a_difference() {
    let Places { top, to, .. } = &places();
    File::create(top.join("image")).unwrap().set_len(1 << 20).unwrap();
    Offer::of(top).deliver(to).unwrap();
    File::options()
        .write(true)
        .open(to.join("top/image"))
        .unwrap()
        .write_all_at(b"x", 9999)
        .unwrap();
    Offer::of(top).deliver(to).unwrap();
    assert_eq!(fs::read(to.join("top/image")).unwrap(), vec![0; 1 << 20]);
}

#[test]
fn resuming_keeps_the_pieces_that_are_still_right() {
    let Places { top, to, .. } = &places();
    let (image, mut content) = (top.join("image"), noise(1, 6));
    fs::write(to.join("image"), "old").unwrap();
    fs::write(&image, &content).unwrap();
    Offer::of(&image).interrupt(to, &[0, 1, 4]);
    assert_eq!(fs::read(to.join("image")).unwrap(), b"old");

    content[PIECE_BYTES] ^= 1;
    fs::write(&image, &content).unwrap();
    assert_eq!(Offer::of(&image).deliver(to).unwrap(), 4);
    assert!(fs::read(to.join("image")).unwrap() == content);
    assert_eq!(names(to), ["image"]);
}

#[test]
fn what_the_source_has_lost_since_the_interruption_does_not_arrive() {
    let Places { top, to, .. } = &places();
    ["a", "b", "c"].iter().for_each(|name| fs::write(top.join(name), name).unwrap());
    Offer::of(top).interrupt(to, &[0, 1]);
    fs::remove_file(top.join("a")).unwrap();
    assert_eq!(Offer::of(top).deliver(to).unwrap(), 1);
    assert_eq!(names(&to.join("top")), ["b", "c"]);
}

#[test]
fn files_that_are_there_already_are_synced_too() {
    let Places { top, to, .. } = &places();
    fs::create_dir(to.join("top")).unwrap();
    let on_both_sides = |name: &str| {
        [top, &to.join("top")].iter().for_each(|side| fs::write(side.join(name), name).unwrap());
    };
    on_both_sides("kept");
    let offer = Offer::of(top);
    let (mut tree, lacking) = offer.plan(to).unwrap();
    assert!(lacking.not_any());
    tree.begin().unwrap();
    tree.each(tree.ids(), super::include_unwritten).unwrap();
    let pending = tree.builder.syncer.pending().unwrap();
    let synced: Vec<_> = pending.iter().map(|it| it.metadata().unwrap().ino()).collect();
    assert_eq!(synced, ["top", "top/kept"].map(|name| to.join(name).metadata().unwrap().ino()));

    (0..FEW_ENTRIES).for_each(|number| on_both_sides(&number.to_string()));
    let offer = Offer::of(top);
    let (tree, lacking) = offer.plan(to).unwrap();
    assert!(lacking.not_any());
    assert_eq!(tree.builder.syncer.volumes().len(), 1);
}

#[test]
fn what_could_not_be_synced_is_not_resumed() {
    let Places { top, to, .. } = &places();
    fs::write(top.join("image"), noise(1, 2)).unwrap();
    let offer = Offer::of(&top.join("image"));
    let (mut tree, lacking) = offer.plan(to).unwrap();
    offer.write(&mut tree, lacking.iter_ones());
    let cannot_be_synced = File::open("/dev/null").unwrap();
    tree.builder.syncer.add(|| Ok(Rc::new(cannot_be_synced))).unwrap();
    let failure = tree.finish().unwrap_err();
    tree.abandon(&failure);
    drop(tree);
    assert_eq!(offer.deliver(to).unwrap(), 2);
}

#[test]
fn another_transfer_clears_away_an_abandoned_one() {
    let Places { top, to, outside, .. } = &places();
    fs::write(top.join("a"), noise(1, 2)).unwrap();
    Offer::of(top).interrupt(to, &[0]);
    assert_eq!(names(to).len(), 2);
    Offer::of(outside).deliver(to).unwrap();
    assert_eq!(names(to), ["outside"]);
}

#[test]
fn resume_state_names_its_version_and_another_version_is_not_trusted() {
    let Places { top, to, outside, .. } = &places();
    fs::write(top.join("a"), noise(1, 2)).unwrap();
    Offer::of(top).interrupt(to, &[0]);
    let [state, staged] = &names(to)[..] else { panic!("{:?}", names(to)) };
    assert_eq!(fs::read(to.join(state)).unwrap(), b"rcp-cast resume state 1\ntop\0");

    fs::write(to.join(state), b"rcp-cast resume state 2\ntop\0").unwrap();
    Offer::of(outside).deliver(to).unwrap();
    assert_eq!(names(to), [staged, "outside"]);
}

#[test]
fn links_in_dir_never_lead_a_write_outside() {
    let Places { top, to, outside, .. } = &places();
    fs::create_dir(top.join("sub")).unwrap();
    for name in ["soft", "hard", "sub/file"] {
        fs::write(top.join(name), "text").unwrap();
        chmod(top.join(name), 0o644);
    }
    fs::write(outside.join("other"), "mine").unwrap();
    fs::write(outside.join("equal"), "text").unwrap();
    chmod(outside.join("equal"), 0o600);
    fs::create_dir(to.join("top")).unwrap();
    symlink(outside.join("other"), to.join("top/soft")).unwrap();
    fs::hard_link(outside.join("equal"), to.join("top/hard")).unwrap();
    symlink(outside, to.join("top/sub")).unwrap();

    let refusal = Offer::of(top).deliver(to).unwrap_err().to_string();
    assert!(refusal.contains("top/sub is a symbolic link"), "{refusal}");
    fs::remove_file(to.join("top/sub")).unwrap();
    Offer::of(top).deliver(to).unwrap();

    assert_eq!(fs::read(to.join("top/soft")).unwrap(), b"text");
    assert_eq!(names(outside), ["equal", "other"]);
    assert_eq!(fs::read(outside.join("other")).unwrap(), b"mine");
    assert_eq!((mode(outside.join("equal")), mode(to.join("top/hard"))), (0o600, 0o644));
}

#[test]
fn links_under_the_temporary_names_never_lead_a_write_outside() {
    let link_makers: [fn(PathBuf, PathBuf) -> std::io::Result<()>; 2] = [symlink, fs::hard_link];
    for make_link in link_makers {
        let Places { top, to, outside, .. } = &places();
        fs::write(top.join("image"), noise(1, 2)).unwrap();
        fs::write(outside.join("start"), noise(1, 1)).unwrap();
        let offer = Offer::of(&top.join("image"));
        offer.interrupt(to, &[0]);
        for name in names(to) {
            fs::remove_file(to.join(&name)).unwrap();
            make_link(outside.join("start"), to.join(name)).unwrap();
        }
        assert_eq!(offer.deliver(to).unwrap(), 2);
        assert!(fs::read(outside.join("start")).unwrap() == noise(1, 1));
    }
}

#[test]
fn a_folder_is_never_replaced_by_a_file() {
    let Places { top, to, .. } = &places();
    fs::write(top.join("name"), "file").unwrap();
    fs::create_dir(to.join("name")).unwrap();
    let refusal = Offer::of(&top.join("name")).deliver(to).unwrap_err().to_string();
    assert!(refusal.contains("name is a folder here"), "{refusal}");
    assert_eq!(names(to), ["name"]);
}

#[test]
fn set_id_bits_are_left_out_and_that_is_said() {
    let Places { top, to, .. } = &places();
    fs::write(top.join("su"), "").unwrap();
    chmod(top.join("su"), 0o6755);
    let offer = Offer::of(top);
    let (mut tree, _) = offer.plan(to).unwrap();
    tree.begin().unwrap();
    assert!(tree.finish().unwrap()[0].starts_with("set-id bits left out"));
    assert_eq!(mode(to.join("top/su")), 0o755);
}

#[test]
fn receivers_that_share_a_dir_merge_their_work() {
    let Places { top, to, .. } = &places();
    fs::create_dir(top.join("sub")).unwrap();
    fs::write(top.join("sub/a"), noise(1, 2)).unwrap();
    fs::hard_link(top.join("sub/a"), top.join("b")).unwrap();
    let offer = Offer::of(top);
    let mut receivers = [offer.plan(to).unwrap(), offer.plan(to).unwrap()];
    receivers.iter_mut().for_each(|(tree, lacking)| offer.write(tree, lacking.iter_ones()));
    for (mut tree, _) in receivers {
        tree.finish().unwrap();
    }
    assert_eq!(names(to), ["top"]);
    assert!(fs::read(to.join("top/b")).unwrap() == noise(1, 2));
    assert_eq!(fs::metadata(to.join("top/sub/a")).unwrap().nlink(), 2);
}

#[test]
fn a_hard_link_follows_its_file_when_another_receiver_replaces_that() {
    let Places { top, to, .. } = &places();
    fs::write(top.join("a"), noise(1, 1)).unwrap();
    fs::hard_link(top.join("a"), top.join("b")).unwrap();
    let offer = Offer::of(top);
    offer.deliver(to).unwrap();

    let (mut tree, _) = offer.plan(to).unwrap();
    tree.begin().unwrap();
    fs::copy(top.join("a"), to.join("theirs")).unwrap();
    fs::rename(to.join("theirs"), to.join("top/a")).unwrap();
    tree.finish().unwrap();
    assert_eq!(fs::metadata(to.join("top/a")).unwrap().nlink(), 2);
    assert_eq!(names(&to.join("top")), ["a", "b"]);
}

#[test]
fn a_dir_that_holds_the_source_leaves_it_untouched() {
    let Places { top, outside, .. } = &places();
    fs::write(top.join("su"), "program").unwrap();
    chmod(top.join("su"), 0o4755);
    fs::hard_link(top.join("su"), top.join("twin")).unwrap();
    fs::write(outside.join("blob"), "weights").unwrap();
    symlink(outside.join("blob"), top.join("link")).unwrap();
    let changed = || {
        ["", "su", "link"]
            .map(|name| top.join(name).symlink_metadata().unwrap())
            .map(|it| (it.ino(), it.ctime_nsec()))
    };
    let before = changed();

    assert_eq!(Offer::of(top).deliver(top.parent().unwrap()).unwrap(), 0);
    let following = Offer::with(top, &Selection { follow_links: true, ..Selection::default() });
    let refusal = following.deliver(top.parent().unwrap()).unwrap_err().to_string();
    assert!(refusal.contains("the sender's own link"), "{refusal}");
    assert_eq!(changed(), before);
}

#[test]
fn a_changed_source_is_named_whether_or_not_it_has_data() {
    let Places { top, .. } = &places();
    fs::write(top.join("empty"), "").unwrap();
    fs::write(top.join("full"), "data").unwrap();
    let offer = Offer::of(top);
    fs::write(top.join("empty"), "not now").unwrap();
    fs::write(top.join("full"), "d").unwrap();
    assert!(offer.source.check_unread().unwrap_err().to_string().contains("top/empty changed"));
    let read = offer.source.reader().batch(TRANSFER, &[0], None);
    assert!(read.unwrap_err().to_string().contains("top/full changed"));
}

#[test]
fn names_that_the_sender_has_unlinked_part_here_too() {
    let Places { top, to, .. } = &places();
    fs::write(top.join("a"), noise(1, 1)).unwrap();
    fs::hard_link(top.join("a"), top.join("b")).unwrap();
    Offer::of(top).deliver(to).unwrap();

    fs::remove_file(top.join("b")).unwrap();
    fs::copy(top.join("a"), top.join("b")).unwrap();
    let modified = fs::metadata(top.join("a")).unwrap().modified().unwrap();
    File::open(top.join("b")).unwrap().set_modified(modified).unwrap();
    Offer::of(top).deliver(to).unwrap();
    let inode = |name| fs::metadata(to.join("top").join(name)).unwrap().ino();
    assert_ne!(inode("a"), inode("b"));
}

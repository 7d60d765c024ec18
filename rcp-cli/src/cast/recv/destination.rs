//! Where a receiver puts what it gets, and which transfers fit there.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::{fs, process};

use anyhow::{Context, Result, bail};
use nix::unistd::Uid;

use super::compare::Comparison;
use super::device::{Device, Images};
use super::download::{Download, Stored};
use super::stdout::Stdout;
use super::store::Store;
use super::tree::{Disturbed, Surplus, Tree};
use super::upstream::Upstream;
use crate::cast::args::{Privileges, RecvArgs};
use crate::cast::manifest::{Content, Manifest};
use crate::cast::pieces::{Layout, Piece, PieceSet};
use crate::cast::protocol::{Digest, PipeEnd, Request, UNVERIFIED_PIPE};
use crate::command::Misuse;
use crate::output::and_more;

/// How often a tree that another program changes is repaired before the transfer fails.
const MAX_REPAIRS: usize = 2;

pub enum Destination {
    Folder { dir: PathBuf, privileges: Privileges, may_delete: bool },
    Device(PathBuf, Images),
    Stdout,
}

/// What a transfer that did not fail has brought.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Complete,
    /// All but what the sender could not read.
    Incomplete,
    /// Nothing: the sender only asked what would be deleted.
    DryRun,
}

impl Destination {
    /// Finds the mistakes that need no sender to show.
    pub fn new(args: &RecvArgs) -> Result<Self> {
        let Some(dir) = &args.dir else {
            let device = args.device.clone().unwrap_or_default();
            let images = if args.force { Images::Any } else { Images::Usable };
            return Device::check_path(&device).map(|()| Self::Device(device, images));
        };
        if dir == Path::new("-") {
            if args.keep_running {
                bail!(Misuse(
                    "--keep-running would run transfers together on standard output".into()
                ));
            }
            return Ok(Self::Stdout);
        }
        if args.privileges.owners && !Uid::effective().is_root() {
            bail!("only root can keep owners; leave out --owners, or run the receiver as root");
        }
        if dir.exists() && !dir.is_dir() {
            bail!(
                "{} is not a folder; to overwrite a device or image, use --device",
                dir.display()
            );
        }
        // For `push` the transfer follows at once, and may be a dry run.
        if args.pushed_as.is_none() {
            fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
        }
        Ok(Self::Folder {
            dir: std::path::absolute(dir)?.components().collect(),
            privileges: args.privileges,
            // Whoever set a service up is not there when a transfer comes.
            may_delete: args.allow_delete || !args.keep_running,
        })
    }

    pub fn shown(&self) -> &Path {
        match self {
            Self::Folder { dir: path, .. } | Self::Device(path, _) => path,
            Self::Stdout => Path::new("standard output"),
        }
    }

    /// Identifies the destination, so that the sender recognises a receiver that has restarted.
    pub fn fingerprint(&self) -> Digest {
        // Two receivers' standard outputs are never the same place.
        let process = matches!(self, Self::Stdout).then(process::id);
        blake3::hash(format!("{:?} {process:?}", self.shown()).as_bytes()).into()
    }

    pub fn take_files(
        &self,
        upstream: &Upstream,
        mut download: Download,
        encoded: Vec<u8>,
        node: &str,
        half_written: &AtomicBool,
    ) -> Result<(Stored, Outcome)> {
        let manifest = Manifest::decode(&encoded).context("the sender's manifest is refused")?;
        drop(encoded);
        let layout = Layout::of(&manifest)?;
        let comparison = Comparison { layout: &layout, peer: upstream };
        if let Some(deletion) = &manifest.deletion {
            let dir = self.folder_to_delete_in()?;
            if deletion.is_dry_run {
                let surplus = Surplus::find(dir, &manifest)?;
                upstream.send(&Request::WouldDelete(surplus.listed().clone()))?;
                let stored = download.files(&layout, layout.no_pieces(), &mut DryRun(surplus))?;
                return Ok((stored, Outcome::DryRun));
            }
        }
        let mut stored = match self {
            Self::Folder { dir, privileges, .. } => fill_tree(download, &layout, || {
                Tree::plan(dir, node, &manifest, *privileges, comparison)
            }),
            Self::Device(path, images) => {
                let Content { size, holes } = self.only_file(&manifest)?;
                let mut device = Device::open(path, *size, holes, *images, half_written)?;
                device.inspect(&upstream.head()?)?;
                download.files(&layout, device.lacking(comparison)?, &mut device)
            }
            Self::Stdout => {
                let mut stdout = Stdout::open(self.only_file(&manifest)?.size)?;
                download.files(&layout, !layout.no_pieces(), &mut stdout)
            }
        }?;
        let Some(first) = manifest.unreadable.first() else {
            return Ok((stored, Outcome::Complete));
        };
        let first = manifest.path_in(first.parent, &first.name);
        let paths = and_more(first.display(), manifest.unreadable.len());
        stored.remarks.push(format!("left out, being unreadable at the sender: {paths}"));
        Ok((stored, Outcome::Incomplete))
    }

    fn folder_to_delete_in(&self) -> Result<&Path> {
        match self {
            Self::Folder { dir, may_delete: true, .. } => Ok(dir),
            Self::Folder { .. } => bail!(
                "a receiver with --keep-running takes --delete only if it has --allow-delete; add \
                 that there, or send without --delete"
            ),
            _ => bail!("--delete is for folders, and {} is none", self.shown().display()),
        }
    }

    pub fn take_pipe(
        &self,
        download: Download,
        end: PipeEnd,
        half_written: &AtomicBool,
    ) -> Result<Stored> {
        match self {
            Self::Folder { .. } => {
                bail!("a pipe has no name to store it under; receive it with - or --device")
            }
            Self::Device(path, images) => {
                let size = match end {
                    PipeEnd::Unverified => bail!(UNVERIFIED_PIPE),
                    PipeEnd::Exit => 0,
                    PipeEnd::Length(size) => size,
                };
                download.pipe(&mut Device::open(path, size, &[], *images, half_written)?)
            }
            Self::Stdout => download.pipe(&mut Stdout::open(0)?),
        }
    }

    fn only_file<'a>(&self, manifest: &'a Manifest) -> Result<&'a Content> {
        let shown = self.shown().display();
        manifest
            .only_file()
            .with_context(|| format!("{shown} takes one file, not several or a tree"))
    }
}

/// It wants no pieces, and only passes its remarks on.
struct DryRun<'a>(Surplus<'a>);

impl Store for DryRun<'_> {
    fn write(&mut self, _: Piece, _: &[u8]) -> Result<()> {
        bail!("a dry run stores nothing")
    }

    fn finish(&mut self) -> Result<Vec<String>> {
        self.0.remarks()
    }
}

/// Takes a tree, and plans anew if parts of it are gone or changed at the end.
fn fill_tree<'a>(
    mut download: Download,
    layout: &Layout,
    plan: impl Fn() -> Result<(Tree<'a>, PieceSet)>,
) -> Result<Stored> {
    let mut repairs = Vec::new();
    loop {
        let (mut tree, lacking) = plan()?;
        let error = match download.files(layout, lacking, &mut tree) {
            Ok(mut stored) => {
                stored.remarks.append(&mut repairs);
                return Ok(stored);
            }
            Err(error) => error,
        };
        let Some(disturbed) = error.downcast_ref::<Disturbed>() else { return Err(error) };
        if repairs.len() == MAX_REPAIRS || !download.is_complete() {
            bail!("{error:#}; stop what does that, such as a purge of old files, and send again");
        }
        repairs.push(format!("{disturbed}, and whatever was lost has been fetched again"));
    }
}

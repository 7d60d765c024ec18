//! `--delete`: what the sent folders have on this node, and the source lacks.
//!
//! It is listed before the receiver says that it is ready, and the sender then checks that the
//! source has gained nothing. So a receiver whose tree is the source deletes none of it.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::stat::{FileStat, SFlag};

use super::dirent::{Dirent, file_type};
use super::staging::Staging;
use super::sweep::{Action, Fate, Mount, Sweep};
use crate::cast::doomed::Doomed;
use crate::cast::exclude::Excludes;
use crate::cast::manifest::{EntryId, Kind, Manifest, Names};

use crate::output::and_more;

pub struct Surplus<'a> {
    dir: &'a Path,
    manifest: &'a Manifest,
    excludes: Excludes,
    /// By their folders and names. `None` is DIR.
    strays: Vec<(Option<EntryId>, OsString)>,
    /// The entries under whose name there is a folder and should be none, or the reverse.
    replaced: HashSet<EntryId>,
    /// What a dry run has found.
    listed: Doomed,
    tallies: Tallies,
}

/// The first of a kind, and how many there are.
#[derive(Default)]
struct Tally(Option<(String, usize)>);

impl Tally {
    fn add(&mut self, shown: impl FnOnce() -> String) {
        self.0.get_or_insert_with(|| (shown(), 0)).1 += 1;
    }

    fn text(&self) -> Option<String> {
        self.0.as_ref().map(|(first, count)| and_more(first, *count))
    }
}

#[derive(Default)]
struct Tallies {
    deleted: Tally,
    mounted: Tally,
    sources: Tally,
    unfinished: Tally,
    failed: Tally,
}

impl Tallies {
    fn add(&mut self, path: &Path, fate: Fate) {
        let shown = || path.display().to_string();
        match fate {
            Fate::Goes { .. } => self.deleted.add(shown),
            Fate::Mounted => self.mounted.add(shown),
            Fate::Source => self.sources.add(shown),
            Fate::Unfinished => self.unfinished.add(shown),
            Fate::Failed(error) => self.failed.add(|| format!("{} ({error})", shown())),
        }
    }
}

/// The names that the source has.
struct Source<'a> {
    sent: Names<'a>,
    left_out: HashSet<(Option<EntryId>, &'a OsStr)>,
}

impl<'a> Surplus<'a> {
    /// Looks through DIR and changes nothing. Without `--delete` it finds nothing.
    pub fn find(dir: &'a Path, manifest: &'a Manifest) -> Result<Self> {
        let mut surplus = Self {
            dir,
            manifest,
            excludes: Excludes::new(manifest.deletion.as_ref().map_or(&[], |it| &it.excludes))?,
            strays: Vec::new(),
            replaced: HashSet::new(),
            listed: Doomed::default(),
            tallies: Tallies::default(),
        };
        let Some(deletion) = &manifest.deletion else { return Ok(surplus) };
        let root = match File::open(dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(surplus),
            opened => Rc::new(opened.with_context(|| surplus.cannot_read(None))?),
        };
        let left_out = manifest.left_out().map(|it| (it.parent, &*it.name)).collect();
        let source = Source { sent: manifest.names(), left_out };
        if deletion.covers_dir {
            surplus.search(&source, None, &root, None)?;
            return Ok(surplus);
        }
        for (id, entry) in manifest.iter().filter(|(_, entry)| entry.parent.is_none()) {
            let dirent = Dirent::new(&root, &entry.name);
            let found = dirent.stat().with_context(|| surplus.cannot_read(Some(id)))?;
            match (entry.kind == Kind::Folder, found.as_ref().map(is_folder)) {
                (true, Some(true)) => surplus.enter(&source, id, &dirent, None)?,
                (true, Some(false)) | (false, Some(true)) if deletion.is_dry_run => bail!(
                    "{} is of another type at the sender, and --delete removes only what is \
                     inside the trees; move it away",
                    surplus.shown(Some(id)).display()
                ),
                _ => {}
            }
        }
        Ok(surplus)
    }

    fn enter(
        &mut self,
        source: &Source,
        id: EntryId,
        dirent: &Dirent,
        outer: Option<Mount>,
    ) -> Result<()> {
        let folder = dirent.open_folder().with_context(|| self.cannot_read(Some(id)))?;
        self.search(source, Some(id), &folder, outer)
    }

    /// `outer` is the mount of the folder above, unless this is the top of a tree.
    fn search(
        &mut self,
        source: &Source,
        id: Option<EntryId>,
        folder: &Rc<File>,
        outer: Option<Mount>,
    ) -> Result<()> {
        let manifest = self.manifest;
        let mount = Mount::of(folder).with_context(|| self.cannot_read(id))?;
        if let Some(id) = id.filter(|_| outer.is_some_and(|outer| outer != mount)) {
            self.tallies.add(&manifest.path(id), Fate::Mounted);
            return Ok(());
        }
        let mut children = Dirent::all_in(folder).with_context(|| self.cannot_read(id))?;
        children.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        for child in children.iter().filter(|it| !source.left_out.contains(&(id, &*it.name))) {
            let Some(stat) = child.stat().with_context(|| self.cannot_read(id))? else { continue };
            let Some(&sent) = source.sent.get(&(id, &*child.name)) else {
                self.add_stray(id, child, &stat);
                continue;
            };
            match (manifest[sent].kind == Kind::Folder, is_folder(&stat)) {
                (true, true) => self.enter(source, sent, child, Some(mount))?,
                (false, false) => {}
                _ if manifest.is_senders_link(sent, &stat) => {}
                _ => self.add_replaced(sent, child, &stat)?,
            }
        }
        Ok(())
    }

    fn is_dry_run(&self) -> bool {
        self.manifest.deletion.as_ref().is_some_and(|it| it.is_dry_run)
    }

    fn add_stray(&mut self, folder: Option<EntryId>, dirent: &Dirent, stat: &FileStat) {
        if self.is_dry_run() {
            self.sweep(Action::List, folder, dirent, stat);
        } else {
            self.strays.push((folder, dirent.name.clone()));
        }
    }

    fn add_replaced(&mut self, id: EntryId, dirent: &Dirent, stat: &FileStat) -> Result<()> {
        ensure!(
            self.sweep(Action::List, self.manifest[id].parent, dirent, stat),
            "{} is of another type at the sender, and cannot be replaced: it is or holds something \
             that is excluded, mounted, unreadable or the source; move it away",
            self.shown(Some(id)).display()
        );
        self.replaced.insert(id);
        Ok(())
    }

    fn sweep(
        &mut self,
        action: Action,
        folder: Option<EntryId>,
        dirent: &Dirent,
        stat: &FileStat,
    ) -> bool {
        let is_dry_run = self.is_dry_run();
        let observer = &mut |path: &Path, fate| match (action, fate) {
            (Action::List, _) if !is_dry_run => {}
            (Action::List, Fate::Goes { is_folder }) => self.listed.add(path, is_folder),
            (_, fate) => self.tallies.add(path, fate),
        };
        let path = self.manifest.path_in(folder, &dirent.name);
        let (excludes, deletion) = (&self.excludes, self.manifest.deletion.as_ref());
        deletion.is_some_and(|deletion| {
            Sweep { action, excludes, deletion, observer }.run(dirent, stat, path)
        })
    }

    /// What a dry run would delete.
    pub fn listed(&self) -> &Doomed {
        &self.listed
    }

    /// Whether the entry takes the place of something that a rename cannot replace.
    pub fn makes_way_for(&self, id: EntryId) -> bool {
        self.replaced.contains(&id)
    }

    pub(super) fn make_way(&mut self, staging: &mut Staging, id: EntryId) -> Result<()> {
        let entry = &self.manifest[id];
        let dirent = staging.with(id, |staging| staging.final_dirent(id))?;
        // Another receiver that shares DIR may have replaced it already.
        if let Some(stat) = staging.with(id, |_| dirent.stat())?
            && is_folder(&stat) != (entry.kind == Kind::Folder)
        {
            self.sweep(Action::Delete, entry.parent, &dirent, &stat);
        }
        self.remarks().map(drop)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.strays.is_empty()
    }

    /// Deletes all that it can. What it cannot makes [`remarks`](Self::remarks) fail.
    pub(super) fn delete(&mut self, staging: &mut Staging) -> Result<()> {
        for (folder, name) in std::mem::take(&mut self.strays) {
            let found = staging.folder(folder).and_then(|open| {
                let dirent = Dirent::new(&open, name);
                Ok((dirent.stat()?, dirent))
            });
            if let (Some(stat), dirent) = found.with_context(|| self.cannot_read(folder))? {
                self.sweep(Action::Delete, folder, &dirent, &stat);
            }
        }
        Ok(())
    }

    pub fn remarks(&self) -> Result<Vec<String>> {
        let Tallies { deleted, mounted, sources, unfinished, failed } = &self.tallies;
        if let Some(failed) = failed.text() {
            bail!("cannot delete {failed}, in {}", self.dir.display());
        }
        let remarks = [
            ("deleted", deleted),
            ("mounts that --delete keeps out of:", mounted),
            ("not deleted, since the source seems to be there:", sources),
            ("not deleted, since another receiver may be using it:", unfinished),
        ];
        Ok(remarks
            .iter()
            .filter_map(|(words, it)| Some(format!("{words} {}", it.text()?)))
            .collect())
    }

    fn shown(&self, id: Option<EntryId>) -> PathBuf {
        id.map_or_else(|| self.dir.to_owned(), |id| self.dir.join(self.manifest.path(id)))
    }

    fn cannot_read(&self, id: Option<EntryId>) -> String {
        format!("cannot look for what to delete in {}", self.shown(id).display())
    }
}

fn is_folder(stat: &FileStat) -> bool {
    file_type(stat) == SFlag::S_IFDIR
}

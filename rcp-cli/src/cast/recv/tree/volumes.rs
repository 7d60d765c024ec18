//! The file systems that hold a transfer. DIR may have others mounted inside it.

use std::collections::HashMap;
use std::collections::hash_map::Entry as Slot;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use nix::sys::statvfs::fstatvfs;
use nix::unistd::Uid;

use super::recovery::Recovered;
use super::staging::Staging;
use crate::cast::manifest::Kind;
use crate::cast::pieces::Layout;
use crate::units::Size;

/// Network file systems report blocks of a megabyte, but do not round files up to them.
const MAX_BLOCK_BYTES: u64 = 4096;

/// A file system, and what the transfer adds to it.
pub struct Volume {
    pub folder: Rc<File>,
    shown: PathBuf,
    block_bytes: u64,
    bytes: u64,
    inodes: u64,
}

impl Volume {
    pub fn all(staging: &mut Staging, layout: &Layout, recovered: &Recovered) -> Result<Vec<Self>> {
        let manifest = staging.manifest;
        let mut volumes = HashMap::new();
        let mut device_under = |staging: &mut Staging, folder_id| {
            let folder = staging.folder(folder_id)?;
            let device = folder.metadata()?.dev();
            if let Slot::Vacant(slot) = volumes.entry(device) {
                slot.insert(Self::new(folder, staging.shown(folder_id))?);
            }
            io::Result::Ok(device)
        };
        // The device that each entry's children are on.
        let mut inner_devices = Vec::with_capacity(manifest.iter().len());
        let top = device_under(staging, None).with_context(|| staging.cannot_store(None))?;
        for (id, entry) in manifest.iter() {
            inner_devices.push(if entry.kind == Kind::Folder && !staging.is_new(id) {
                staging.with(id, |staging| device_under(staging, Some(id)))?
            } else {
                entry.parent.map_or(top, |parent| inner_devices[parent.index()])
            });
        }
        for (id, entry) in manifest.iter().filter(|&(id, _)| staging.is_new(id)) {
            volumes.entry(inner_devices[id.index()]).and_modify(|volume| {
                let lacking = layout.pieces_of(id).filter(|&number| !recovered.pieces[number]);
                volume.bytes += layout.bytes_of(lacking).next_multiple_of(volume.block_bytes);
                let exists =
                    recovered.entries.contains(&id) || matches!(entry.kind, Kind::HardLink(_));
                volume.inodes += u64::from(!exists);
            });
        }
        Ok(volumes.into_values().collect())
    }

    fn new(folder: Rc<File>, shown: PathBuf) -> io::Result<Self> {
        let block_bytes = fstatvfs(&*folder)?.fragment_size().clamp(1, MAX_BLOCK_BYTES);
        Ok(Self { folder, shown, block_bytes, bytes: 0, inodes: 0 })
    }

    pub fn check_space(&self) -> Result<()> {
        let room = fstatvfs(&*self.folder)?;
        let is_root = Uid::effective().is_root();
        let blocks = if is_root { room.blocks_free() } else { room.blocks_available() };
        let free = blocks.saturating_mul(room.fragment_size());
        // A total of 0 means that the file system keeps no such count.
        ensure!(
            self.bytes <= free || room.blocks() == 0,
            "not enough space in {}: {} is free and {} is needed, since old files stay until \
             the new ones are complete",
            self.shown.display(),
            Size(free),
            Size(self.bytes)
        );
        ensure!(
            self.inodes <= room.files_free() || room.files() == 0,
            "not enough space in {}: {} inodes are free and {} are needed",
            self.shown.display(),
            room.files_free(),
            self.inodes
        );
        Ok(())
    }
}

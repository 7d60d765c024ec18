//! Tells from an image's first bytes that it cannot work on a disk.

use crate::units::Size;

const CONVERT: &str = "convert it with `qemu-img convert -O raw`";
const DECOMPRESS: &str = "send what it holds, with a decompressor in --exec";
const UNPACK: &str = "send the raw image that it holds";

/// Formats that are not a disk's own bytes: the offset, the magic number, its name, the remedy.
const CONTAINERS: &[(usize, &[u8], &str, &str)] = &[
    (0, b"QFI\xfb", "qcow2", CONVERT),
    (0, b"QED\0", "QED", CONVERT),
    (0, b"KDMV", "VMDK", CONVERT),
    (0, b"COWD", "VMDK", CONVERT),
    (0, b"# Disk DescriptorFile", "VMDK", CONVERT),
    (64, b"\x7f\x10\xda\xbe", "VDI", CONVERT),
    // A VHD of fixed size has this only at its end, and works.
    (0, b"conectix", "VHD", CONVERT),
    (0, b"vhdxfile", "VHDX", CONVERT),
    (0, b"WithoutFreeSpace", "Parallels", CONVERT),
    (0, b"WithouFreSpacExt", "Parallels", CONVERT),
    (0, b"\x1f\x8b\x08", "gzip", DECOMPRESS),
    (0, b"\xfd7zXZ\0", "xz", DECOMPRESS),
    (0, b"\x5d\0\0\x80\0", "lzma", DECOMPRESS),
    (0, b"\x28\xb5\x2f\xfd", "zstd", DECOMPRESS),
    // pzstd begins with a skippable frame.
    (0, b"\x50\x2a\x4d\x18", "zstd", DECOMPRESS),
    (4, b"1AY&SY", "bzip2", DECOMPRESS),
    (0, b"\x04\x22\x4d\x18", "lz4", DECOMPRESS),
    (0, b"\x02\x21\x4c\x18", "lz4", DECOMPRESS),
    (0, b"LZIP\x01", "lzip", DECOMPRESS),
    (0, b"\x89LZO\0", "lzop", DECOMPRESS),
    (0, b"PK\x03\x04", "zip", UNPACK),
    (0, b"7z\xbc\xaf\x27\x1c", "7z", UNPACK),
    (0, b"Rar!\x1a\x07", "RAR", UNPACK),
    (257, b"ustar", "tar", UNPACK),
    (0, b"\x3a\xff\x26\xed", "Android sparse", UNPACK),
    (0, b"partclone-image", "partclone", UNPACK),
    (0, b"\0ntfsclone-image", "ntfsclone", UNPACK),
    (0, b"MSWIM\0\0\0", "WIM", UNPACK),
];

const SECTOR_SIZES: [u64; 4] = [512, 1024, 2048, 4096];
const GPT_SIGNATURE: &[u8] = b"EFI PART";
const GPT_LAST_USABLE_OFFSET: usize = 48;

#[derive(Clone, Copy)]
pub struct Disk {
    pub size: u64,
    /// An image file has no sectors of its own.
    pub sector_bytes: Option<u64>,
}

/// What is wrong and what to do about it, in words that follow "the image".
pub fn flaw(head: &[u8], disk: Disk) -> Option<String> {
    if head.is_empty() {
        return Some("is empty; check where it comes from".to_owned());
    }
    let has = |at: usize, magic| head.get(at..).is_some_and(|rest| rest.starts_with(magic));
    match CONTAINERS.iter().find(|&&(at, magic, ..)| has(at, magic)) {
        Some((_, _, format, remedy)) => Some(format!("is in {format} format, not raw; {remedy}")),
        None => gpt_flaw(head, disk),
    }
}

/// A GPT's header is in the second sector, so its place tells the size of sectors.
fn gpt_flaw(head: &[u8], disk: Disk) -> Option<String> {
    let table_for = |sector_bytes: u64| {
        let header =
            head.get(sector_bytes as usize..).filter(|it| it.starts_with(GPT_SIGNATURE))?;
        let last_usable = header.get(GPT_LAST_USABLE_OFFSET..)?.first_chunk()?;
        Some((sector_bytes, u64::from_le_bytes(*last_usable)))
    };
    let (sector_bytes, last_usable) =
        disk.sector_bytes.into_iter().chain(SECTOR_SIZES).find_map(table_for)?;
    if let Some(own) = disk.sector_bytes.filter(|&own| own != sector_bytes) {
        return Some(format!(
            "has a GPT for {sector_bytes}-byte sectors, and the disk has {own}-byte sectors; \
             make an image for those"
        ));
    }
    let covered = last_usable.saturating_add(1).saturating_mul(sector_bytes);
    (covered > disk.size).then(|| {
        format!(
            "has a GPT for a disk of {}, and this one holds {}; shrink the table",
            Size(covered),
            Size(disk.size)
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cast::protocol::HEAD_BYTES;

    const MIB: u64 = 1 << 20;

    fn with_tables(sector_sizes: &[usize]) -> Vec<u8> {
        let mut head = vec![0; HEAD_BYTES];
        for &at in sector_sizes {
            head[at..][..8].copy_from_slice(b"EFI PART");
            head[at + 48..][..8].copy_from_slice(&(MIB / at as u64 - 1).to_le_bytes());
        }
        head
    }

    #[test]
    fn a_gpt_must_suit_the_sectors_and_the_size() {
        for (tables, sector_bytes, size, complaint) in [
            (&[][..], Some(4096), 1, None),
            (&[512], Some(512), MIB, None),
            (&[4096], None, MIB, None),
            (&[512, 4096], Some(4096), MIB, None),
            (&[512], Some(4096), MIB, Some("GPT for 512-byte sectors")),
            (&[4096], Some(512), MIB, Some("GPT for 4096-byte sectors")),
            (&[512], None, MIB - 1, Some("GPT for a disk of 1 MiB")),
        ] {
            match (flaw(&with_tables(tables), Disk { size, sector_bytes }), complaint) {
                (Some(flaw), Some(complaint)) => assert!(flaw.contains(complaint), "{flaw}"),
                (flaw, complaint) => assert_eq!(flaw.as_deref(), complaint),
            }
        }
    }

    #[test]
    fn a_head_cut_anywhere_is_judged_by_the_fields_that_it_has_whole() {
        let mut head = with_tables(&[512]);
        head[560..568].fill(0xff);
        for len in 1..head.len() {
            let disk = Disk { size: MIB, sector_bytes: Some(512) };
            assert_eq!(flaw(&head[..len], disk).is_some(), len >= 568, "{len}");
        }
    }
}

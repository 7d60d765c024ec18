//! What a mode may grant in place of an ACL that cannot be kept.
//!
//! With an ACL, the group's bits are only a mask, and an entry may give a user less than the
//! group or others have. Without it, the same mode would let in people whom it kept out.

const POSIX_VERSION: u32 = 2;
const USER: u16 = 0x02;
const GROUP_OBJ: u16 = 0x04;
const GROUP: u16 = 0x08;
const MASK: u16 = 0x10;

const NFS4_DENY: u32 = 1;

const OWNER_ONLY: u32 = 0o700;
const EVERYTHING: u32 = 0o777;

/// The permission bits that give nobody more than this POSIX ACL did.
pub fn posix_limit(acl: &[u8]) -> u32 {
    let Some((entries, [])) =
        acl.strip_prefix(&POSIX_VERSION.to_le_bytes()).map(<[u8]>::as_chunks::<8>)
    else {
        return OWNER_ONLY;
    };
    let rights = |tag: u16| {
        let tagged = entries.iter().filter(move |entry| entry[..2] == tag.to_le_bytes());
        tagged.map(|entry| u32::from(entry[2] & 7))
    };
    let mask = rights(MASK).next().unwrap_or(7);
    let common = |tag| rights(tag).fold(7, |all, one| all & one & mask);
    // A named user may be in the owning group. A named group only adds to what that one has.
    let group = common(GROUP_OBJ) & common(USER);
    let others = common(USER) & common(GROUP);
    OWNER_ONLY | group << 3 | others
}

/// The same for an NFSv4 ACL on a file of this `mode`. `None` if the ACL only repeats the mode,
/// as that of most files on NFS does.
pub fn nfs4_limit(acl: &[u8], mode: u32) -> Option<u32> {
    let Some(types) = nfs4_named_entries(acl) else { return Some(OWNER_ONLY) };
    if types.contains(&NFS4_DENY) {
        return Some(OWNER_ONLY);
    }
    // The server may show what it allows named users in the group's bits.
    (!types.is_empty()).then_some(EVERYTHING & !0o070 | (mode & 7) << 3)
}

/// The types of the entries that name a user or group. The encoding is `fattr4_acl` of RFC 7530.
fn nfs4_named_entries(mut acl: &[u8]) -> Option<Vec<u32>> {
    let word = |rest: &mut &[u8]| Some(u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?));
    let mut types = Vec::new();
    for _ in 0..word(&mut acl)? {
        let (kind, _flags, _rights) = (word(&mut acl)?, word(&mut acl)?, word(&mut acl)?);
        let len = word(&mut acl)? as usize;
        let who = &acl.split_off(..len.checked_next_multiple_of(4)?)?[..len];
        if !matches!(who, b"OWNER@" | b"GROUP@" | b"EVERYONE@") {
            types.push(kind);
        }
    }
    Some(types)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn posix(entries: &[(u16, u32)]) -> Vec<u8> {
        let entries = entries.iter().map(|&(tag, rights)| u64::from(tag) | u64::from(rights) << 16);
        POSIX_VERSION.to_le_bytes().into_iter().chain(entries.flat_map(u64::to_le_bytes)).collect()
    }

    fn nfs4(entries: &[(u32, &str)]) -> Vec<u8> {
        let mut acl = (entries.len() as u32).to_be_bytes().to_vec();
        for &(kind, who) in entries {
            acl.extend([kind, 0, 1, who.len() as u32].map(u32::to_be_bytes).as_flattened());
            acl.extend(who.bytes());
            acl.resize(acl.len().next_multiple_of(4), 0);
        }
        acl
    }

    #[test]
    fn nobody_gains_from_the_loss_of_a_posix_acl() {
        for bits in 0..1 << 15 {
            let [user, owning, named, mask, others] = [0, 3, 6, 9, 12].map(|at| bits >> at & 7);
            let acl = posix(&[(USER, user), (GROUP_OBJ, owning), (GROUP, named), (MASK, mask)]);
            let mode = (mask << 3 | others) & posix_limit(&acl);
            // Each kind of person: the rights under the mode alone, and under the ACL.
            let (as_member, as_other) = (mode >> 3, mode & 7);
            for (now, before) in [
                (as_member, user & mask),
                (as_member, owning & mask),
                (as_other, user & mask),
                (as_other, named & mask),
                (as_other, others),
            ] {
                assert_eq!(now & !before, 0, "{bits:o}");
            }
        }
    }

    #[test]
    fn an_acl_that_only_grants_takes_nothing_from_the_rest() {
        let acl = posix(&[(USER, 6), (GROUP_OBJ, 4), (MASK, 6)]);
        assert_eq!(0o664 & posix_limit(&acl), 0o644);
    }

    #[test]
    fn an_nfs4_acl_counts_only_if_it_names_someone() {
        assert_eq!(nfs4_limit(&nfs4(&[(0, "OWNER@"), (1, "GROUP@")]), 0o604), None);
        assert_eq!(nfs4_limit(&nfs4(&[(0, "OWNER@"), (0, "ann@lab")]), 0o664), Some(0o747));
        assert_eq!(nfs4_limit(&nfs4(&[(1, "bob"), (0, "EVERYONE@")]), 0o644), Some(0o700));
    }

    #[test]
    fn damage_never_takes_the_owners_rights_and_a_cut_leaves_only_those() {
        let whole = nfs4(&[(0, "OWNER@"), (0, "ann@lab")]);
        (0..whole.len()).for_each(|len| assert_eq!(nfs4_limit(&whole[..len], 0o777), Some(0o700)));
        assert_eq!(posix_limit(&posix(&[(USER, 7)])[..11]), 0o700);

        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut both = [whole.clone(), posix(&[(USER, 6), (GROUP_OBJ, 4), (MASK, 6)])];
            for acl in &mut both {
                let at = random.usize(..acl.len());
                acl[at] = random.u8(..);
            }
            let limits = [nfs4_limit(&both[0], 0o777).unwrap_or(0o777), posix_limit(&both[1])];
            assert!(limits.iter().all(|limit| limit >> 6 == 7), "{both:?}");
        }
    }
}

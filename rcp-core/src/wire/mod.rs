//! The bytes on the wire, as `docs/protocol.md` specifies them.

/// The first byte of every frame.
pub const MAGIC: u8 = 0xC9;
/// Where a frame has its flags.
pub const FLAGS_OFFSET: usize = 3;
/// The flag which says that the destination is a shared port, not an owned one.
pub const SHARED_PORT_FLAG: u8 = 0x80;
/// Where a frame has its destination port, in network byte order.
pub const TO_PORT_OFFSET: usize = 4;
/// Where a frame has its source port, in network byte order.
pub const FROM_PORT_OFFSET: usize = 6;
/// The shortest frame limit that a link may have.
pub const MIN_FRAME: usize = 512;

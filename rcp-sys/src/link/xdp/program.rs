//! The XDP program, assembled here so that building needs no BPF compiler.
//!
//! It steers frames for this process's own ports to the socket of the queue on which they came.
//! Everything else passes to the kernel as if the program were not there.

use std::os::fd::{AsRawFd, RawFd};

use rcp_core::wire::{FLAGS_OFFSET, MAGIC, SHARED_PORT_FLAG, TO_PORT_OFFSET};

use crate::link::ethernet::{ETHER_TYPE_OFFSET, HEADER_BYTES};
use crate::os::bpf::{Instruction, Map};

/// `struct xdp_md`.
const CONTEXT_DATA: usize = 0;
const CONTEXT_DATA_END: usize = 4;
const CONTEXT_QUEUE: usize = 16;

const HELPER_MAP_LOOKUP_ELEM: i32 = 1;
const HELPER_REDIRECT_MAP: i32 = 51;
const XDP_PASS: i32 = 2;

/// A call takes its arguments from `R1` on, returns in `R0`, and preserves `R6`.
#[derive(Clone, Copy)]
enum Register {
    R0 = 0,
    R1 = 1,
    R2 = 2,
    R3 = 3,
    R6 = 6,
    Stack = 10,
}
use Register::{R0, R1, R2, R3, R6, Stack};

#[derive(Clone, Copy)]
enum Width {
    Word = 0x00,
    Half = 0x08,
    Byte = 0x10,
}

/// Jumps on a register and a constant.
#[derive(Clone, Copy)]
enum Test {
    /// On all 64 bits, as a pointer needs.
    Equal = 0x15,
    HasBits = 0x46,
    Differs = 0x56,
}

/// The index into the table of ports: the port's two bytes as they lie in the frame.
pub(super) fn port_key(port: u16) -> u32 {
    port.to_be().into()
}

pub(super) fn assemble(
    mac: [u8; 6],
    ether_type: u16,
    ports: &Map<bool>,
    sockets: &Map<RawFd>,
) -> Vec<Instruction> {
    const KEY_ON_STACK: i16 = -4;
    let [a, b, c, d, e, f] = mac;
    let mut code = Assembler::default();

    code.load(Width::Word, R6, R1, CONTEXT_QUEUE);
    code.load(Width::Word, R2, R1, CONTEXT_DATA);
    code.load(Width::Word, R3, R1, CONTEXT_DATA_END);
    code.copy_plus(R1, R2, (HEADER_BYTES + TO_PORT_OFFSET + size_of::<u16>()) as i32);
    code.pass_if_above(R1, R3);

    for (width, offset, test, value) in [
        (Width::Half, ETHER_TYPE_OFFSET, Test::Differs, ether_type.to_be().into()),
        (Width::Word, 0, Test::Differs, i32::from_ne_bytes([a, b, c, d])),
        (Width::Half, 4, Test::Differs, u16::from_ne_bytes([e, f]).into()),
        (Width::Byte, HEADER_BYTES, Test::Differs, MAGIC.into()),
        // Other processes may listen to a shared port too, and XDP cannot copy a frame.
        (Width::Byte, HEADER_BYTES + FLAGS_OFFSET, Test::HasBits, SHARED_PORT_FLAG.into()),
    ] {
        code.load(width, R1, R2, offset);
        code.pass_if(R1, test, value);
    }

    code.load(Width::Half, R1, R2, HEADER_BYTES + TO_PORT_OFFSET);
    code.store_word(Stack, KEY_ON_STACK, R1);
    code.load_map(R1, ports);
    code.copy_plus(R2, Stack, KEY_ON_STACK.into());
    code.call(HELPER_MAP_LOOKUP_ELEM);
    code.pass_if(R0, Test::Equal, 0);
    code.load(Width::Byte, R1, R0, 0);
    code.pass_if(R1, Test::Equal, 0);

    code.load_map(R1, sockets);
    code.copy_plus(R2, R6, 0);
    // What to do if the queue has no socket.
    code.set(R3, XDP_PASS);
    code.call(HELPER_REDIRECT_MAP);
    code.exit();
    code.finish()
}

/// Encodes instructions as RFC 9669 defines them. Every jump goes to one ending, which passes.
#[derive(Default)]
struct Assembler {
    code: Vec<Instruction>,
    jumps: Vec<usize>,
}

impl Assembler {
    fn set(&mut self, to: Register, value: i32) {
        self.emit(0xb7, to, R0, 0, value);
    }

    fn copy_plus(&mut self, to: Register, from: Register, addend: i32) {
        self.emit(0xbf, to, from, 0, 0);
        self.emit(0x07, to, R0, 0, addend);
    }

    fn load(&mut self, width: Width, to: Register, base: Register, offset: usize) {
        self.emit(0x61 | width as u8, to, base, offset as i16, 0);
    }

    fn store_word(&mut self, base: Register, offset: i16, from: Register) {
        self.emit(0x63, base, from, offset, 0);
    }

    /// A load of 64 bits takes two slots. A source of 1 says that the constant names a map.
    fn load_map(&mut self, to: Register, map: &impl AsRawFd) {
        self.emit(0x18, to, R1, 0, map.as_raw_fd());
        self.emit(0, R0, R0, 0, 0);
    }

    fn pass_if(&mut self, register: Register, test: Test, value: i32) {
        self.jumps.push(self.code.len());
        self.emit(test as u8, register, R0, 0, value);
    }

    fn pass_if_above(&mut self, register: Register, limit: Register) {
        self.jumps.push(self.code.len());
        self.emit(0x2d, register, limit, 0, 0);
    }

    fn call(&mut self, helper: i32) {
        self.emit(0x85, R0, R0, 0, helper);
    }

    fn exit(&mut self) {
        self.emit(0x95, R0, R0, 0, 0);
    }

    fn finish(mut self) -> Vec<Instruction> {
        for &jump in &self.jumps {
            self.code[jump].offset = (self.code.len() - jump - 1) as i16;
        }
        self.set(R0, XDP_PASS);
        self.exit();
        self.code
    }

    fn emit(&mut self, code: u8, to: Register, from: Register, offset: i16, immediate: i32) {
        let (low, high) = if cfg!(target_endian = "little") { (to, from) } else { (from, to) };
        let registers = (high as u8) << 4 | low as u8;
        self.code.push(Instruction { code, registers, offset, immediate });
    }
}

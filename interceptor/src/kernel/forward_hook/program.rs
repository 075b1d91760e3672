//! The forward hook's program. aya has no netfilter programs, so it is written out as instructions.
//!
//! An agent keeps the program that it finds pinned, so a changed one needs a new pin and priority.
//!
//! ```text
//! packet = bpf_dynptr_from_skb(context.skb)
//! bpf_dynptr_read(&destination, packet)
//! return destination == address ? NF_DROP : NF_ACCEPT
//! ```

use std::net::IpAddr;

use aya::{Btf, sys::BpfHelper};
use aya_obj::{
    btf::BtfKind,
    generated::{
        BPF_ADD, BPF_ALU64, BPF_CALL, BPF_DW, BPF_EXIT, BPF_JEQ, BPF_JMP, BPF_JMP32, BPF_LDX,
        BPF_MEM, BPF_MOV, BPF_PSEUDO_KFUNC_CALL, BPF_W, BPF_X, bpf_insn,
    },
};

/// Registers. A function's arguments are in 1 to 5, and the first of ours is the context.
const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
const SCRATCH: u8 = 1;
const STACK: u8 = 10;

/// Where `struct bpf_nf_ctx` has the packet.
const SKB_IN_CONTEXT: i16 = 8;
/// Our two variables, on the stack.
const PACKET: i16 = -16;
const DESTINATION: i16 = -32;

/// The number by which this kernel knows the function that opens a packet for reading.
pub fn find_packet_reader() -> Option<u32> {
    let types = Btf::from_sys_fs().ok()?;
    types
        .id_by_type_name_kind("bpf_dynptr_from_skb", BtfKind::Func)
        .ok()
}

/// Drops the packets to `address`, and accepts all others of its family.
pub fn dropping(address: IpAddr, packet_reader: u32) -> Vec<bpf_insn> {
    let (octets, place_in_header) = match address {
        IpAddr::V4(address) => (address.octets().to_vec(), 16),
        IpAddr::V6(address) => (address.octets().to_vec(), 24),
    };
    let mut program = vec![load(BPF_DW, 1, CONTEXT, SKB_IN_CONTEXT), set(2, 0)];
    program.extend(point_at(3, PACKET));
    program.push(call_kernel_function(packet_reader));

    program.extend(point_at(1, DESTINATION));
    program.push(set(2, octets.len() as i32));
    program.extend(point_at(3, PACKET));
    program.extend([set(4, place_in_header), set(5, 0)]);
    program.push(call_helper(BpfHelper::BPF_FUNC_dynptr_read));

    program.push(set(RESULT, libc::NF_ACCEPT));
    let (words, _) = octets.as_chunks();
    for (word, place) in words.iter().zip((DESTINATION..).step_by(4)) {
        program.push(load(BPF_W, SCRATCH, STACK, place));
        program.extend(exit_unless(SCRATCH, i32::from_ne_bytes(*word)));
    }
    program.extend([set(RESULT, libc::NF_DROP), exit()]);
    program
}

fn set(register: u8, value: i32) -> bpf_insn {
    instruction(BPF_ALU64 | BPF_MOV, [register, 0], 0, value)
}

fn load(size: u32, register: u8, pointer: u8, offset: i16) -> bpf_insn {
    instruction(BPF_LDX | BPF_MEM | size, [register, pointer], offset, 0)
}

fn point_at(register: u8, variable: i16) -> [bpf_insn; 2] {
    [
        instruction(BPF_ALU64 | BPF_MOV | BPF_X, [register, STACK], 0, 0),
        instruction(BPF_ALU64 | BPF_ADD, [register, 0], 0, variable.into()),
    ]
}

fn call_kernel_function(id: u32) -> bpf_insn {
    let kind = BPF_PSEUDO_KFUNC_CALL as u8;
    instruction(BPF_JMP | BPF_CALL, [0, kind], 0, id as i32)
}

fn call_helper(helper: BpfHelper) -> bpf_insn {
    instruction(BPF_JMP | BPF_CALL, [0, 0], 0, helper as i32)
}

fn exit_unless(register: u8, value: i32) -> [bpf_insn; 2] {
    let skip_if_equal = instruction(BPF_JMP32 | BPF_JEQ, [register, 0], 1, value);
    [skip_if_equal, exit()]
}

fn exit() -> bpf_insn {
    instruction(BPF_JMP | BPF_EXIT, [0, 0], 0, 0)
}

fn instruction(code: u32, [target, source]: [u8; 2], offset: i16, value: i32) -> bpf_insn {
    bpf_insn {
        code: code as u8,
        _bitfield_align_1: [],
        _bitfield_1: bpf_insn::new_bitfield_1(target, source),
        off: offset,
        imm: value,
    }
}

//! Finds the branch that took the program somewhere, for a monitor's report.

use iced_x86::{Decoder, DecoderOptions, FlowControl};

/// The direct branch to `target` that ends the block at `start`: its kind, and its address.
pub fn ending_block(code: &[u8], start: u64, target: u64) -> Option<(&'static str, u64)> {
    let mut instructions = Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter();
    let last = instructions.find(|it| it.flow_control() != FlowControl::Next)?;
    let kind = match last.flow_control() {
        FlowControl::Call => "`call`",
        FlowControl::UnconditionalBranch => "`jmp`",
        _ => "a conditional jump",
    };
    (last.near_branch_target() == target).then_some((kind, last.ip()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_branch_to_the_target_is_named() {
        let code = b"\x90\xb8\xe9\0\0\0\xe8\x10\0\0\0\xeb\x20";
        assert_eq!(ending_block(code, 0x100, 0x11b), Some(("`call`", 0x106)));
        assert_eq!(ending_block(code, 0x100, 0x12d), None);
        assert_eq!(ending_block(&code[..8], 0x100, 0x11b), None);
    }
}

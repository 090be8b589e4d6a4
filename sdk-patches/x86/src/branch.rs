//! Finds the branch that took the program somewhere, for a monitor's report.

use iced_x86::{Decoder, DecoderOptions, FlowControl};

/// The first direct branch to `target` in the run of code at `start`: its kind, and its address.
pub fn leaving_run(code: &[u8], start: u64, target: u64) -> Option<(&'static str, u64)> {
    let mut instructions = Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter();
    let last = instructions.find(|it| match it.flow_control() {
        FlowControl::Next => false,
        FlowControl::ConditionalBranch => it.near_branch_target() == target,
        _ => true,
    })?;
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
        assert_eq!(leaving_run(code, 0x100, 0x11b), Some(("`call`", 0x106)));
        assert_eq!(leaving_run(code, 0x100, 0x12d), None);
        assert_eq!(leaving_run(&code[..8], 0x100, 0x11b), None);
    }

    #[test]
    fn a_run_goes_on_past_other_conditional_jumps() {
        let code = b"\x74\x10\x75\x10\xeb\x10";
        assert_eq!(leaving_run(code, 0x100, 0x114), Some(("a conditional jump", 0x102)));
        assert_eq!(leaving_run(code, 0x100, 0x116), Some(("`jmp`", 0x104)));
    }
}

# counted(rounds, place) runs 2 + 5 * rounds instructions, and never those of `unused`.
        .intel_syntax noprefix
        .globl counted, unused
        .type counted, @function
counted:
        xor eax, eax
1:      stc
        mov [rsi], eax
        adc eax, 0
        dec rdi
        jnz 1b
        ret
unused:
        nop
        ret
        .section .note.GNU-stack, ""

//! The few functions that the prebuilt `core` and `alloc` expect of a libc.

core::arch::global_asm!(
    "
    .globl memcpy, memmove, memset, memcmp, bcmp, strlen, rust_eh_personality, _Unwind_Resume
    memmove:
        mov rax, rdi
        sub rax, rsi
        cmp rax, rdx
        jae memcpy
        mov rax, rdi
    2:  cmp rdx, 8
        jb 3f
        sub rdx, 8
        mov rcx, [rsi + rdx]
        mov [rdi + rdx], rcx
        jmp 2b
    3:  sub rdx, 1
        jb 4f
        mov cl, [rsi + rdx]
        mov [rdi + rdx], cl
        jmp 3b
    memcpy:
        mov rax, rdi
        lea rcx, [rdx - 16]
        cmp rcx, 512
        jb 5f
        mov rcx, rdx
        rep movsb
    4:  ret
    // For a small structure, REP takes longer to start than this to finish. `memmove` comes here
    // too, so the last piece is loaded first.
    5:  movups xmm1, [rsi + rcx]
        xor edx, edx
    6:  movups xmm0, [rsi + rdx]
        movups [rdi + rdx], xmm0
        add rdx, 16
        cmp rdx, rcx
        jb 6b
        movups [rdi + rcx], xmm1
        ret

    memset:
        mov r8, rdi
        mov eax, esi
        mov rcx, rdx
        rep stosb
        mov rax, r8
        ret

    memcmp:
    bcmp:
        xor eax, eax
        xor ecx, ecx
    2:  cmp rcx, rdx
        je 3f
        movzx eax, byte ptr [rdi + rcx]
        movzx r8d, byte ptr [rsi + rcx]
        inc rcx
        sub eax, r8d
        jz 2b
    3:  ret

    strlen:
        mov rax, -1
    2:  inc rax
        cmp byte ptr [rdi + rax], 0
        jne 2b
        ret

    rust_eh_personality:
    _Unwind_Resume:
        ud2
    "
);

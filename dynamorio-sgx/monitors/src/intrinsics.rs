//! What the compiler expects of a libc. DynamoRIO's loader lacks `bcmp`, and its others are slow.

core::arch::global_asm!(
    "
    .globl memcpy, memset, bcmp
    .hidden memcpy, memset, bcmp
memcpy:
    mov rax, rdi
    cmp rdx, 16
    jb 3f
    mov rcx, rdx
    rep movsb
    ret
2:  movzx ecx, byte ptr [rsi + rdx]
    mov [rdi + rdx], cl
3:  sub rdx, 1
    jae 2b
    ret

memset:
    mov r8, rdi
    mov eax, esi
    mov rcx, rdx
    rep stosb
    mov rax, r8
    ret

2:  mov rax, [rdi + rdx]
    cmp rax, [rsi + rdx]
    jne 4f
bcmp:
    sub rdx, 8
    jae 2b
    add rdx, 8
3:  xor eax, eax
    sub rdx, 1
    jb 5f
    mov al, [rdi + rdx]
    cmp al, [rsi + rdx]
    je 3b
4:  mov eax, 1
5:  ret
    "
);

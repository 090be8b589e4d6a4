// The start of the entry's page, which is the only one of the runtime's that is measured. Nothing
// here may use another until the state is READY.

// The page after the image. Changes the flags.
.macro find_config register
    lea \register, [rip + _end + 4095]
    and \register, -4096
.endm

// Changes RAX, RCX and RDI.
.macro zero_up_to end
    mov rcx, \end
    sub rcx, rdi
    xor eax, eax
    rep stosb
.endm

.text
.balign 4096

// An entry while the state is not READY. R10 is the configuration.
.Lnot_ready:
    // The base address is not measured, and the configuration's addresses are for base 0.
    lea r11, [r10 + {STATE_OFFSET} + 4096]
    cmp r11, [r10 + {TCS_SLOTS}]
    jne .Lrefuse_unchecked
    // An AEX has interrupted the check or the wipe. The host can only resume it.
    test rax, rax
    jnz .Lonly_resume
    mov r11b, {BUSY}
    lock cmpxchg [r10 + {STATE_OFFSET}], r11b
    jne .Lrefuse_unchecked

    // The stack is in pages that are added before EINIT, and are of no use yet.
    mov r11, rsp
    mov rsp, [r10 + {STATIC_POOL}]
    add rsp, {STUB_STACK_SIZE}
.irp register, r11, r10, rcx, rdx, rsi, rdi, r8, r9, rbx, r12
    push \register
.endr
    push 2
    popfq
    // In an enclave this gives XFRM. Every SGX processor with AVX has AVX2, and with AVX-512, VL.
    xor ecx, ecx
    xgetbv
    bt eax, 2
    adc ecx, 0
    bt eax, 7
    adc ecx, 0
    mov r12, [r10 + {STUB_ENTRIES} + 8 * rcx]
    lea rbx, [r10 + {CHECKS}]
    // The list ends at a check of no pages.
2:  mov rdi, [rbx]
    mov rsi, [rbx + 8]
    mov al, 1
    sub rsi, rdi
    jz 3f
    lea rdx, [rbx + 16]
    call r12
    add rbx, {CHECK_SIZE}
    test al, al
    jnz 2b
3:
.irp register, r12, rbx, r9, r8, rdi, rsi, rdx, rcx, r10, rsp
    pop \register
.endr
.if {TEST_HOOKS}
    test dword ptr [r10 + {DISABLED_DEFENCES}], {PAGE_CHECK}
    jnz 2f
.endif
    test al, al
    jz .Laltered
2:  mov byte ptr [r10 + {STATE_OFFSET}], {READY}
    xor eax, eax
    jmp _start

.Laltered:
    mov edi, {ALTERED}
    jmp .Lexit_unchecked
.Lonly_resume:
    mov edi, {HANDLED}
    jmp .Lexit_unchecked
.Lrefuse_unchecked:
    mov edi, {REFUSED}
.Lexit_unchecked:
    xor esi, esi
    mov rbx, rcx
    mov eax, {EEXIT}
    enclu

// Makes the runtime as it was built, and leaves with the request that the thread has staged. RDI
// and RSI bound the heap that is in use. The caller is on the enclave's only TCS, so whatever else
// the host enters finds the state BUSY.
.globl ratel_wipe
ratel_wipe:
    find_config r10
    mov byte ptr [r10 + {STATE_OFFSET}], {BUSY}
    mov r8, rsi
    mov rbx, fs:[{HOST_RIP}]
    mov rbp, fs:[{HOST_RBP}]
    mov rsp, fs:[{HOST_RSP}]
    // An AEX would save the registers in the SSA again.
    mov eax, {XSAVE_MASK} | {AMX}
    xor edx, edx
    xrstor64 [rip + .Lexit_state]
.irp register, r9d, r11d, r12d, r13d, r14d, r15d
    xor \register, \register
.endr
    zero_up_to r8

    mov rdi, [r10 + {RUNTIME_DATA}]
    mov rsi, [r10 + {INITIAL_DATA}]
    mov rcx, [r10 + {INITIAL_DATA} + 8]
    sub rcx, rsi
    rep movsb
    zero_up_to r10

    // The TCS's own pages, but for the host's RSP and RBP, which an AEX gives back.
    mov rdi, [r10 + {TCS_SLOTS}]
    lea r8, [rdi + {FIRST_URSP}]
    add rdi, 4096
    zero_up_to r8
    add rdi, 16
    mov r8, [r10 + {TCS_SLOTS} + 8]
    zero_up_to r8

    mov edi, {OCALL}
    mov esi, {WIPED}
    xor r8d, r8d
    // From here on the primary handler finds no thread, and changes nothing.
    mov byte ptr [r10 + {STATE_OFFSET}], {READY}
    xor r10d, r10d
    mov eax, {EEXIT}
    enclu


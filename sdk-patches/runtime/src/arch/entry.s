// Jumps to `label` if this is a test build with that defence off. Changes R10.
.macro unless_defended defence, label
.if {TEST_HOOKS}
    find_config r10
    test dword ptr [r10 + {DISABLED_DEFENCES}], \defence
    jnz \label
.endif
.endm

// Changes RAX and RDX.
.macro load_extended components, image:vararg
    mov eax, \components
    xor edx, edx
    xrstor64 \image
.endm

// Drops the host's flags and floating-point state. Needs a stack; changes RAX, RDX and R10.
.macro entry_hygiene
    unless_defended {ENTRY_HYGIENE}, 9f
    push 2
    popfq
    load_extended .LALL_COMPONENTS, [rip + .Lentry_state]
    lfence
9:
.endm

// An XSAVE image in which every component is in its initial state.
.macro initial_state mxcsr
    .balign 64
    .short {FCW}
    .zero 22
    .long \mxcsr
    .zero 576 - 28
.endm

.macro guest_registers operation
    \operation rax, 0
    \operation rcx, 1
    \operation rdx, 2
    \operation rbx, 3
    \operation rbp, 5
    \operation rsi, 6
    \operation rdi, 7
    \operation r8, 8
    \operation r9, 9
    \operation r10, 10
    \operation r12, 12
    \operation r13, 13
    \operation r14, 14
    \operation r15, 15
.endm
.macro save_register name, index
    mov [r11 + {REGISTERS} + 8 * \index], \name
.endm
.macro load_register name, index
    mov \name, [r11 + {REGISTERS} + 8 * \index]
.endm
// The runtime's code uses no other part of the extended state, which so stays in the CPU.
.macro vector_registers operation
.irp index, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    \operation \index
.endr
.endm
.macro save_vector index
    movaps [r11 + {VECTORS} + 16 * \index], xmm\index
.endm
.macro load_vector index
    movaps xmm\index, [r11 + {VECTORS} + 16 * \index]
.endm

// Touches what a `Prefetch` names. Changes RAX and the flags.
.macro prefetch_from segment, offset:vararg
    mov rax, \segment[\offset + {CODE}]
    movzx eax, byte ptr [rax]
    mov rax, \segment[\offset + {READ}]
    movzx eax, byte ptr [rax]
    mov rax, \segment[\offset + {WRITE}]
    lock or byte ptr [rax], 0
    lfence
    test byte ptr \segment[\offset + {DELAY}], 1
    jz 9f
    .rept 20
    lea rax, [rax + 1]
    .endr
9:
.endm
.macro load_resumed name, index
    mov \name, fs:[{RESUMED_REGISTERS} + 8 * \index]
.endm

// Saves the guest at a gate, where RCX is its next instruction and R11 is free.
.macro save_caller
    mov r11, fs:[{THREAD}]
    guest_registers save_register
    save_register rsp, .LRSP
    save_register rcx, .LRIP
    vector_registers save_vector
    mov word ptr [r11 + {IS_PARTLY_SAVED}], 1
    mov rsp, [r11 + {STACK_TOP}]
    pushfq
    pop rax
    save_register rax, .LRFLAGS
    save_register rax, .LR11
    // DF or AC.
    test eax, 0x40400
    jz 2f
    push 2
    popfq
2:
.endm
.set .LALL_COMPONENTS, {XSAVE_MASK} | {AMX}
.set .LRSP, 4
.set .LR11, 11
.set .LRFLAGS, 16
.set .LRIP, 17

.section .rodata
    .balign 64
.Lentry_state:
    initial_state {ENTRY_MXCSR}
.Lexit_state:
    initial_state {EXIT_MXCSR}
    // XRSTOR may read the place of a component that it only initialises.
    .zero {SIZE_WITH_AMX} - 576

.bss
    .balign 16
    .zero {BOOT_STACK_SIZE}
.Lboot_stack_top:

.text
.globl _start, ratel_park, ratel_exit_stopped, ratel_thread_begins, ratel_interrupted
.globl ratel_save_rest, ratel_handle_pending, ratel_return, ratel_return_end
.globl ratel_resuming, ratel_resuming_end

// EENTER. Only RAX (CSSA), RBX (the TCS), RCX (where to exit to) and FS can be trusted.
_start:
    find_config r10
    cmp byte ptr [r10 + {STATE_OFFSET}], {READY}
    jne .Lnot_ready
    test rax, rax
    jnz ratel_primary
    cmp byte ptr [rip + {stopped}], 0
    jne .Lrefuse

    // This means nothing unless the TCS has AEX-Notify.
    mov byte ptr [rbx + {FIRST_AEX_NOTIFY}], {NOTIFY}
    mov fs:[{HOST_RIP}], rcx
    mov fs:[{HOST_RSP}], rsp
    mov fs:[{HOST_RBP}], rbp
    lea r10, [rip + ratel_gate]
    mov fs:[{GATE}], r10
    lea r10, [rip + ratel_short_gate]
    mov fs:[{SHORT_GATE}], r10
    cmp rdi, {START}
    je .Lboot

// Claims the parked thread with index RDI, and returns from its `ratel_park`.
.Lresume:
    cmp rdi, {MAX_THREADS}
    jae .Lrefuse
    lfence
    lea r11, [rip + {threads}]
    mov r11, [r11 + rdi * 8]
    test r11, r11
    jz .Lrefuse
    mov al, {PARKED}
    mov dl, {CLAIMED}
    lock cmpxchg [r11 + {STATE}], dl
    jne .Lrefuse
    mov fs:[{THREAD}], r11
    mov rsp, [r11 + {SAVED_RSP}]
    entry_hygiene
    mov r10, [r11 + {TILES}]
    test r10, r10
    jz 2f
    load_extended {AMX}, [r10]
2:  mov rax, [r11 + {GS_BASE}]
    wrgsbase rax
    pop r15
    pop r14
    pop r13
    pop r12
    pop rbp
    pop rbx
    ret

// Nothing of the enclave's is in a register yet.
.Lrefuse:
    mov edi, {REFUSED}
.Lexit_at_once:
    xor esi, esi
    mov rbx, rcx
    xor r10d, r10d
    xor r11d, r11d
    mov eax, {EEXIT}
    enclu

.Lboot:
    mov al, 1
    xchg al, [rip + {started}]
    test al, al
    jnz .Lrefuse
    lea rsp, [rip + .Lboot_stack_top]
    mov rdi, rsi
    mov rsi, rdx
    entry_hygiene
    mov rdx, r8
    mov rcx, r9
    call {boot}
    mov edi, {HANDLED}
    mov rsi, rax
    jmp .Lexit_with_result

// The host has interrupted a notification. That traps as it ends, and so comes back for the hint.
.Ldefer_hint:
    mov r10, rdi
    mov edi, {STOPPED}
    cmp r10, {HINT_FAULT}
    jne 2f
    test dword ptr [rbx + {SECOND_EXIT_INFO}], {EXITINFO_VALID}
    jnz .Lexit_at_once
2:  xor eax, eax
    bts rax, r10
    or fs:[{DEFERRED_HINTS}], rax
    mov edi, {HANDLED}
    jmp .Lexit_at_once

// The primary handler has its own stack, and never looks at the interrupted one.
ratel_primary:
    cmp rax, 1
    jne .Ldefer_hint
    mov r11, rsp
    and rsp, -16
    unless_defended {HANDLER_STACK}, 2f
    lea rsp, [rbx + {HANDLER_STACK_TOP}]
2:  push r11
    push rbp
    push rcx
    push rcx
    mov fs:[{HANDLER_FRAME}], rsp
    entry_hygiene
    mov rdx, rsi
    mov rsi, rdi
    mov rdi, rbx
    call {primary}
    cmp rax, {RESUME}
    je .Lresume_interrupted
    mov rdi, rax
    mov rsi, rdx
.Lexit_primary:
    mov rsp, fs:[{HANDLER_FRAME}]
    mov qword ptr fs:[{HANDLER_FRAME}], 0
    mov rbx, [rsp + 8]
    mov rbp, [rsp + 16]
    mov rsp, [rsp + 24]
    xor r11d, r11d
    jmp .Lexit

// The end of a notification. From `ratel_resuming` on, an AEX makes all of it start over.
.Lresume_interrupted:
    mov qword ptr fs:[{HANDLER_FRAME}], 0
    // The tiles are in no `Context`. They are loaded while an AEX cannot overwrite their frame.
    load_extended {AMX}, [rbx + {FIRST_SSA}]
    mov eax, {EDECCSSA}
    enclu
ratel_resuming:
    cmp qword ptr fs:[{DEFERRED_HINTS}], 0
    je 2f
    ud2
2:  mov rax, fs:[{RESUMED_GS_BASE}]
    wrgsbase rax
    load_extended {XSAVE_MASK}, fs:[{RESUMED_EXTENDED}]
    prefetch_from fs:, {RESUMED_PREFETCH}
    push qword ptr fs:[{RESUMED_REGISTERS} + 8 * .LRFLAGS]
    popfq
    guest_registers load_resumed
    load_resumed rsp, .LRSP
    load_resumed r11, .LR11
    jmp qword ptr fs:[{RESUMED_REGISTERS} + 8 * .LRIP]
ratel_resuming_end:

ratel_exit_stopped:
    mov edi, {STOPPED}
    xor esi, esi
.Lexit_with_result:
    xor r11d, r11d
    cmp qword ptr fs:[{HANDLER_FRAME}], 0
    jne .Lexit_primary
    jmp .Lexit_thread

// Saves the thread, and leaves it in the state in DIL.
ratel_park:
    // Only a panic brings the primary handler here. It must leave by its own entry.
    cmp qword ptr fs:[{HANDLER_FRAME}], 0
    jne ratel_exit_stopped
    call ratel_save_rest
    push rbx
    push rbp
    push r12
    push r13
    push r14
    push r15
    mov r11, fs:[{THREAD}]
    mov [r11 + {SAVED_RSP}], rsp
    mov rcx, [r11 + {TILES}]
    jrcxz 2f
    mov eax, {AMX}
    xor edx, edx
    xsavec64 [rcx]
2:  mov ecx, edi
    mov edi, {OCALL}
    xor esi, esi
.Lexit_thread:
    mov rbx, fs:[{HOST_RIP}]
    mov rbp, fs:[{HOST_RBP}]
    mov rsp, fs:[{HOST_RSP}]
    mov qword ptr fs:[{THREAD}], 0

// EEXIT with RDI and RSI, on the host's stack. A thread in R11 is given up, in state CL.
.Lexit:
    test r11, r11
    jz 2f
    mov [r11 + {STATE}], cl
2:  unless_defended {EXIT_HYGIENE}, 3f
    load_extended .LALL_COMPONENTS, [rip + .Lexit_state]
    xor r8d, r8d
    xor r9d, r9d
    xor r10d, r10d
    xor r11d, r11d
    xor r12d, r12d
    xor r13d, r13d
    xor r14d, r14d
    xor r15d, r15d
    // Unlike XOR, this defines every arithmetic flag.
    sub ecx, ecx
3:  mov eax, {EEXIT}
    jmp ratel_enclu

// Saves what a gate has left of the guest in the CPU. Changes RAX, RDX, R11 and the XMM registers.
ratel_save_rest:
    mov r11, fs:[{THREAD}]
    cmp byte ptr [r11 + {IS_PARTLY_SAVED}], 0
    je 2f
    vector_registers load_vector
    mov eax, {XSAVE_MASK}
    xor edx, edx
    xsave64 [r11 + {EXTENDED}]
    mov byte ptr [r11 + {IS_PARTLY_SAVED}], 0
2:  ret

ratel_gate:
    save_caller
    lea rbx, [rip + {on_call}]
    jmp .Lrun

ratel_short_gate:
    mov fs:[{GUEST_RIP}], r11
    save_caller
    mov rsi, fs:[{GUEST_RIP}]
    lea rbx, [rip + {on_short_call}]
    jmp .Lrun

ratel_interrupted:
    lea rbx, [rip + {on_interrupt}]
    jmp .Lrun
ratel_handle_pending:
    lea rbx, [rip + {on_pending_work}]

// Calls the function in RBX with the thread's `ThreadState`, on its empty stack.
ratel_thread_begins:
.Lrun:
    mov r11, fs:[{THREAD}]
    mov rsp, [r11 + {STACK_TOP}]
    lea rdi, [r11 + {LOCAL}]
    call rbx

// This only reads the saved context, so the primary handler can start it over at any point.
ratel_return:
    mov r11, fs:[{THREAD}]
    cmp byte ptr [r11 + {WORK_PENDING}], 0
    jne ratel_handle_pending
    cmp byte ptr [r11 + {IS_PARTLY_SAVED}], 0
    jne 2f
    load_extended {XSAVE_MASK}, [r11 + {EXTENDED}]
    jmp 3f
2:  vector_registers load_vector
3:  cmp byte ptr [r11 + {PREFETCHES}], 0
    je 4f
    prefetch_from ds:, r11 + {PREFETCH}
4:  load_register rax, .LRIP
    mov fs:[{GUEST_RIP}], rax
    push qword ptr [r11 + {REGISTERS} + 8 * .LRFLAGS]
    popfq
    guest_registers load_register
    load_register rsp, .LRSP
    load_register r11, .LR11
    jmp qword ptr fs:[{GUEST_RIP}]
ratel_return_end:

// Leaves the seconds of the clock whose slot is at R8 in RAX, and its nanoseconds in RDX. Jumps to
// `stale` if the slot's line has ended or is changing.
.macro vdso_read stale
    mov ecx, [r8]
    // Where RDTSC is an OCALL there is never a line.
    cmp qword ptr [r8 + {SPAN}], 0
    je \stale
    lfence
    rdtsc
    shl rdx, 32
    or rax, rdx
    sub rax, [r8 + {TICKS}]
    cmp rax, [r8 + {SPAN}]
    jae \stale
    mul qword ptr [r8 + {RATE}]
    shrd rax, rdx, 32
    add rax, [r8 + {TIME}]
    cmp rax, [r8 + {FLOOR}]
    cmovb rax, [r8 + {FLOOR}]
    and ecx, -2
    cmp ecx, [r8]
    jne \stale
    xor edx, edx
    mov ecx, {SECOND}
    div rcx
.endm

.macro vdso_slot clock
    lea r8, [rip + .Lvdso - {PAGE_SIZE} + {SLOT_SIZE} * \clock]
.endm

// The runtime answers, and renews the line. The first and the last word of the result are then stored
// again, since a watchpoint sees only the program's own stores.
.macro vdso_call number, result, last
    mov eax, \number
    syscall
    test rax, rax
    js 9f
    test \result, \result
    jz 9f
    or qword ptr [\result], 0
    or qword ptr [\result + \last], 0
9:  ret
.endm

.macro vdso_segment kind, flags, start, end, alignment
    .long \kind, \flags
    .quad \start - .Lvdso, \start - .Lvdso, \start - .Lvdso
    .quad \end - \start, \end - \start, \alignment
.endm

.macro vdso_each operation
.irp name, clock_gettime, gettimeofday, time, getcpu
    \operation \name
.endr
.endm

// A global function, in some section.
.macro vdso_symbol name
    .long .Lvdso_name_\name - .Lvdso_strings
    .byte 0x12, 0
    .short 1
    .quad .Lvdso_\name - .Lvdso, 0
.endm

.macro vdso_name name
.Lvdso_name_\name:
    .asciz "__vdso_\name"
.endm

.macro vdso_version flags, index, hash, name, next
    .short 1, \flags, \index, 1
    .long \hash, 20, \next
    .long \name - .Lvdso_strings, 0
.endm

.pushsection .rodata
.globl ratel_vdso, ratel_vdso_end
    .balign 16
ratel_vdso:
.Lvdso:
    // A 64-bit shared object for x86-64, with three program headers and no section headers.
    .byte 0x7f, 'E', 'L', 'F', 2, 1, 1
    .zero 9
    .short 3, 62
    .long 1
    .quad 0, .Lvdso_segments - .Lvdso, 0
    .long 0
    .short 64, 56, 3, 64, 0, 0
.Lvdso_segments:
    // PT_LOAD, PT_DYNAMIC and PT_GNU_EH_FRAME.
    vdso_segment 1, 5, .Lvdso, .Lvdso_end, {PAGE_SIZE}
    vdso_segment 2, 4, .Lvdso_dynamic, .Lvdso_symbols, 8
    vdso_segment 0x6474e550, 4, .Lvdso_frame_index, .Lvdso_frames, 4

.Lvdso_dynamic:
    .quad 14, .Lvdso_file_name - .Lvdso_strings // DT_SONAME
    .quad 4, .Lvdso_hash - .Lvdso // DT_HASH
    .quad 5, .Lvdso_strings - .Lvdso // DT_STRTAB
    .quad 6, .Lvdso_symbols - .Lvdso // DT_SYMTAB
    .quad 10, .Lvdso_strings_end - .Lvdso_strings // DT_STRSZ
    .quad 11, 24 // DT_SYMENT
    .quad 0x6ffffffc, .Lvdso_versions - .Lvdso // DT_VERDEF
    .quad 0x6ffffffd, 2 // DT_VERDEFNUM
    .quad 0x6ffffff0, .Lvdso_symbol_versions - .Lvdso // DT_VERSYM
    .quad 0, 0
.Lvdso_symbols:
    .zero 24
    vdso_each vdso_symbol
.Lvdso_hash:
    // One bucket, whose chain runs through all the symbols.
    .long 1, 5, 1
    .long 0, 2, 3, 4, 0
.Lvdso_versions:
    vdso_version 1, 1, 0x0deebfa1, .Lvdso_file_name, 28
    vdso_version 0, 2, 0x03ae75f6, .Lvdso_version_name, 0
.Lvdso_symbol_versions:
    .short 0, 2, 2, 2, 2
.Lvdso_strings:
    .byte 0
.Lvdso_file_name:
    .asciz "linux-vdso.so.1"
.Lvdso_version_name:
    .asciz "LINUX_2.6"
    vdso_each vdso_name
.Lvdso_strings_end:

    // No function uses the stack, so one entry lets an unwinder through them all.
    .balign 4
.Lvdso_frame_index:
    .byte 1, 0x1b, 0x03, 0x3b
    .long .Lvdso_frames - ., 1
    .long .Lvdso_clock_gettime - .Lvdso_frame_index, .Lvdso_frame - .Lvdso_frame_index
.Lvdso_frames:
    .long 20, 0
    .byte 1
    .asciz "zR"
    .byte 1, 0x78, 16, 1, 0x1b
    // The frame starts at RSP + 8, just above the return address.
    .byte 0x0c, 7, 8, 0x90, 1, 0, 0
.Lvdso_frame:
    .long 16
    .long . - .Lvdso_frames
    .long .Lvdso_clock_gettime - .
    .long .Lvdso_end - .Lvdso_clock_gettime, 0
    .long 0

    .balign 16
.Lvdso_clock_gettime:
    mov eax, {FOLLOWED}
    cmp edi, {CLOCKS}
    jae 2f
    bt eax, edi
    jnc 2f
    vdso_slot 0
    imul eax, edi, {SLOT_SIZE}
    add r8, rax
    vdso_read 2f
    mov [rsi], rax
    mov [rsi + 8], rdx
    xor eax, eax
    ret
2:  vdso_call {CLOCK_GETTIME}, rsi, 8

.Lvdso_gettimeofday:
    test rdi, rdi
    jz 2f
    test rsi, rsi
    jnz 2f
    vdso_slot {REALTIME}
    vdso_read 2f
    mov [rdi], rax
    // Divides by 1,000.
    imul rdx, rdx, 0x10624dd3
    shr rdx, 38
    mov [rdi + 8], rdx
    xor eax, eax
    ret
2:  vdso_call {GETTIMEOFDAY}, rdi, 8

// These are the coarse clock's seconds, which are the fine one's for most of each.
.Lvdso_time:
    vdso_slot {REALTIME}
    vdso_read 2f
    cmp edx, {COARSE_LAG}
    jae 3f
    vdso_slot {REALTIME_COARSE}
    vdso_read 2f
3:  test rdi, rdi
    jz 4f
    mov [rdi], rax
4:  ret
2:  vdso_call {TIME_CALL}, rdi, 0

// Linux keeps the CPU's number in the low 12 bits of TSC_AUX, and its node above them.
.Lvdso_getcpu:
    rdtscp
    test rdi, rdi
    jz 2f
    mov eax, ecx
    and eax, 0xfff
    mov [rdi], eax
2:  test rsi, rsi
    jz 3f
    shr ecx, 12
    mov [rsi], ecx
3:  xor eax, eax
    ret
.Lvdso_end:
ratel_vdso_end:
.popsection

// Makes each kind of access at an address that the test names, and prints the fault and the state
// that it shows. Natively the address is unmapped. Needs -no-pie, so that the code can be copied.
#include <asm/prctl.h>
#include <sys/syscall.h>

#include "attack.h"
#include "fault.h"

#define AREA 8192
#define HOT 120
#define ARITHMETIC_FLAGS 0x8d5

enum need { ANY, LOW_ADDRESS, AVX2, AVX512, MOVDIR64B };

struct access {
    const char *name;
    long need;
    // With the flags live after it, and with them dead.
    struct { char *start, *instruction, *end; } forms[2];
};

// The address is in RDI, and a good one in RSI. The flags are known at the instruction.
#define FORM(setup, instruction, rest)                                                             \
    "7: " setup "; mov %rsp, probe_rsp; mov saved_rsp, %rsp; push $0x8d5; popf;"                   \
    "mov probe_rsp, %rsp; 8: " instruction ";" rest "jmp *landing_address; 9:\n"                   \
    ".pushsection accesses, \"aw\"; .quad 7b, 8b, 9b; .popsection\n"
#define ACCESS_IF(need, name, setup, instruction)                                                  \
    __asm__(".pushsection .rodata; 6: .asciz \"" name "\"; .popsection\n"                          \
            ".pushsection accesses, \"aw\"; .quad 6b, " #need "; .popsection\n.text\n"             \
            FORM(setup, instruction, "") FORM(setup, instruction, "cmp %r15, %r15;"))
#define ACCESS(name, setup, instruction) ACCESS_IF(0, name, setup, instruction)
// The register has passed a check, and then takes the forbidden address.
#define AFTER(change)                                                                              \
    ACCESS("after " change, "mov %rsi, %rax; mov 8(%rax), %bl;" change, "mov 8(%rax), %bl")

__asm__("ANY = 0; LOW_ADDRESS = 1; AVX2 = 2; AVX512 = 3; MOVDIR64B = 4");

ACCESS("load", "", "mov 8(%rdi), %rax");
ACCESS("store", "", "mov %eax, 8(%rdi)");
ACCESS("atomic", "", "xchg %eax, 8(%rdi)");
ACCESS("below", "add $256, %rdi", "mov -248(%rdi), %rax");
ACCESS("far above", "sub $0x7000000, %rdi", "mov 0x7000008(%rdi), %rax");
ACCESS("far below", "add $0x7000000, %rdi", "mov -0x6fffff8(%rdi), %rax");
ACCESS("index", "mov %rdi, %rcx; sub %rsi, %rcx; sar $3, %rcx; mov 8(%rsi), %bl",
       "mov 8(%rsi, %rcx, 8), %rax");
ACCESS("index alone", "shr $1, %rdi", "mov %cx, 8(, %rdi, 2)");
ACCESS("small index", "movzbl %bl, %ebx", "mov (%rdi, %rbx, 8), %rax");
ACCESS("negative base", "mov $-8, %rax; add $16, %rdi", "mov (%rax, %rdi), %rdx");
ACCESS("sse", "", "movdqu %xmm1, 16(%rdi)");
ACCESS("x87", "", "fldt 16(%rdi)");
ACCESS("cmpxchg16b", "", "cmpxchg16b 16(%rdi)");
ACCESS("push", "lea 16(%rdi), %rsp", "push %rax");
ACCESS("push memory", "", "push 8(%rdi)");
ACCESS("pushf", "lea 16(%rdi), %rsp", "pushfw");
ACCESS("pop", "lea 8(%rdi), %rsp", "pop %rax");
ACCESS("pop memory", "", "pop 8(%rdi)");
ACCESS("call", "lea 16(%rdi), %rsp", "call 1f; 1: movq $0, (%rsp)");
ACCESS("call memory", "", "call *(%rdi)");
ACCESS("jump memory", "", "jmp *(%rdi)");
ACCESS("ret", "mov %rdi, %rsp", "ret");
ACCESS("enter", "lea 64(%rdi), %rsp", "enter $16, $0");
ACCESS("nested enter", "lea 16(%rdi), %rbp; lea 256(%rsi), %rsp", "enter $0, $2; movq $0, (%rsp)");
ACCESS("leave", "lea 8(%rdi), %rbp", "leave");
ACCESS("xlat", "lea -200(%rdi), %rbx; mov $208, %al", "xlat");
ACCESS("maskmovq", "pcmpeqb %mm0, %mm0; add $16, %rdi", "maskmovq %mm0, %mm0");
ACCESS("maskmovdqu", "pcmpeqb %xmm0, %xmm0; add $16, %rdi", "maskmovdqu %xmm0, %xmm0");
ACCESS("bt", "mov %rdi, %rax; sub %rsi, %rax; lea 69(, %rax, 8), %rax", "bt %rax, (%rsi)");
ACCESS("bts by rcx", "mov %rsi, %rdx; mov %rdi, %rcx; sub %rsi, %rcx; lea 69(, %rcx, 8), %rcx",
       "bts %rcx, (%rdx)");
ACCESS("btc backwards", "add $0x1000008, %rdi; mov $-0x7ffffff, %edx", "btc %edx, (%rdi)");
ACCESS("btr of a word", "add $24, %rdi; mov $-127, %dx", "btr %dx, (%rdi)");
ACCESS("fxsave", "", "fxsave 64(%rdi); mov $0, %eax; mov $64, %ecx; lea 64(%rdi), %rdi; rep stosq");
ACCESS("xrstor", "mov $1, %eax; xor %edx, %edx", "xrstor 64(%rdi)");
ACCESS("xsave", "xor %eax, %eax; xor %edx, %edx", "xsave 64(%rdi)");
ACCESS("clflush", "", "clflush 64(%rdi)");
ACCESS("selector", "", "mov 8(%rdi), %es");
ACCESS("stos", "add $8, %rdi", "stosq");
ACCESS("movs from", "add $8, %rdi; xchg %rsi, %rdi", "movsq");
ACCESS("rep movs from", "add $8, %rdi; xchg %rsi, %rdi; mov $9, %ecx", "rep movsb");
ACCESS("rep movs to", "add $8, %rdi; mov $9, %ecx", "rep movsl");
ACCESS("rep stos down", "add $800, %rdi; mov $9, %ecx", "std; rep stosw; cld");
ACCESS("repe cmps", "add $8, %rdi; add $16, %rsi; mov $9, %ecx", "repe cmpsb");
ACCESS("repne scas", "add $8, %rdi; mov $-1, %rcx; xor %eax, %eax", "repne scasb");
ACCESS("gs", "sub gs_base, %rdi", "mov %gs:8(%rdi), %rax");
ACCESS("gs base", "wrgsbase %rdi", "mov %ecx, %gs:8");
ACCESS("gs again", "wrgsbase %rsi; mov %gs:8, %bl; wrgsbase %rdi", "mov %gs:8, %bl");
ACCESS("gs call", "wrgsbase %rdi; xor %edx, %edx", "call *%gs:(%rdx, %rdx)");
ACCESS("fs", "sub %fs:0, %rdi; mov %rdi, %rcx; mov $1, %edx", "add %ebx, %fs:(%rcx, %rdx, 8)");
ACCESS_IF(LOW_ADDRESS, "32 bits", "bts $50, %rdi", "mov 8(%edi), %rax; btr $50, %rdi");
ACCESS_IF(LOW_ADDRESS, "32 bits wrap", "mov $-8, %eax", "mov 16(%eax, %edi), %rax");
ACCESS_IF(LOW_ADDRESS, "32 bits rep", "add $8, %edi; mov $9, %ecx", "addr32 rep stosb");
ACCESS_IF(LOW_ADDRESS, "32 bits known", "mov %edi, %eax", "mov 8(%rax), %rax");
ACCESS_IF(AVX2, "vmaskmov", "vpcmpeqb %ymm0, %ymm0, %ymm0", "vmaskmovps %ymm0, %ymm0, 32(%rdi)");
#define INDICES "vmovq %rsi, %xmm1; vpbroadcastq %xmm1, %ymm1; vpinsrq $1, %rdi, %xmm1, %xmm2;"    \
                "vinserti128 $1, %xmm2, %ymm1, %ymm1;"
ACCESS_IF(AVX2, "gather", INDICES "vpcmpeqb %ymm0, %ymm0, %ymm0",
          "vpgatherqq %ymm0, 8(, %ymm1), %ymm3");
ACCESS_IF(AVX2, "gather back", "add $64, %rdi; vpcmpeqb %ymm0, %ymm0, %ymm0; vmovdqa %ymm0, %ymm9",
          "vgatherdps %ymm0, (%rdi, %ymm9, 4), %ymm3");
ACCESS_IF(AVX512, "masked store", "kxnorq %k1, %k1, %k1", "vmovdqu8 %zmm1, 64(%rdi){%k1}");
ACCESS_IF(AVX512, "scatter",
          INDICES "vpbroadcastq %rsi, %zmm20; vinserti64x4 $1, %ymm1, %zmm20, %zmm20; kxnorw %k2, %k2, %k2",
          "vpscatterqd %ymm7, 64(, %zmm20){%k2}");
ACCESS_IF(AVX512, "wide gather", "vpxor %xmm1, %xmm1, %xmm1; mov $0x8000, %eax; kmovw %eax, %k3",
          "vpgatherdd 256(%rdi, %zmm1, 8), %zmm2{%k3}");
ACCESS_IF(MOVDIR64B, "movdir64b", "add $64, %rdi; add $128, %rsi", "movdir64b (%rsi), %rdi");
AFTER("mov %rdi, %rax");
AFTER("xchg %rdi, %rax");
AFTER("cmp %eax, %eax; cmove %rdi, %rax");
AFTER("push %rdi; pop %rax");
AFTER("sub %rsi, %rdi; add %rdi, %rax");
AFTER("xor %rsi, %rdi; xor %rdi, %rax");
AFTER("mov $1, %eax; mul %rdi");
AFTER("mov %rdi, %rdx; cmpxchg %rcx, %rdx; mov %rdi, %rdx; cmpxchg %rcx, %rdx");
AFTER("mov %rdi, 16(%rsi); add $16, %rsi; lodsq; movq $0, -8(%rsi)");
AFTER("movq %rdi, %xmm0; movq %xmm0, %rax");
ACCESS("after pop rsp", "lea 8(%rdi), %rax; push %rax; pop %rsp", "pop %rax");
ACCESS("after a new index",
       "xor %eax, %eax; imul %rax, %rbx; mov 8(%rsi, %rbx), %al; mov %rdi, %rbx; sub %rsi, %rbx",
       "mov 8(%rsi, %rbx), %al");
// None of these touches the address.
ACCESS("harmless prefetch", "", "prefetcht0 (%rdi); prefetchw (%rdi); nopl (%rdi)");
ACCESS("harmless rep", "xor %ecx, %ecx; mov %rdi, %rsi", "rep movsb");
ACCESS_IF(AVX2, "harmless gather", INDICES "vpcmpeqb %xmm0, %xmm0, %xmm0",
          "vpgatherqq %ymm0, 8(, %ymm1), %ymm3");
ACCESS_IF(AVX2, "harmless vmaskmov", "vpxor %xmm0, %xmm0, %xmm0",
          "vpmaskmovq (%rdi), %ymm0, %ymm1");
ACCESS_IF(AVX512, "harmless store", "kxorq %k1, %k1, %k1", "vmovdqu8 %zmm1, 64(%rdi){%k1}");
ACCESS_IF(AVX512, "harmless scatter", INDICES "mov $7, %eax; kmovw %eax, %k2",
          "vpscatterqq %ymm7, 64(, %ymm1){%k2}");

// In the order of a signal frame, up to RSP.
#define REGISTERS "r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp"
#define KEPT "rbx, rbp, r12, r13, r14, r15"

long saved_rsp, probe_rsp, gs_base, code_address, final_registers[REG_RSP + 1];
void enter_probe(uintptr_t address, char *good), landing(void);
void (*landing_address)(void) = landing;
extern struct access __start_accesses[], __stop_accesses[];

__asm__(".text; enter_probe: .irp r, " KEPT "; push %\\r; .endr; sub $64, %rsp; mov %rsp, saved_rsp;"
        "mark = 0x1101; .irp r, rax, rcx, rdx, r8, r9, r10, r11, " KEPT ";"
        "mov $mark, %\\r; mark = mark + 0x101; .endr; pxor %xmm1, %xmm1; pxor %xmm7, %xmm7;"
        "jmp *code_address\n"
        "landing: at = 0; .irp r, " REGISTERS ";"
        "mov %\\r, final_registers + at; at = at + 8; .endr;"
        "mov saved_rsp, %rsp; add $64, %rsp; fninit;"
        ".irp r, r15, r14, r13, r12, rbp, rbx; pop %\\r; .endr; ret");

static char *good, *other;

// Addresses differ from run to run, so only small numbers and distances from `address` count.
static unsigned long digest(const void *registers, uintptr_t address)
{
    unsigned long sum = 0;
    for (const long *value = registers; value <= (const long *)registers + REG_RSP; value++) {
        long distance = *value - address;
        sum = 31 * sum + (labs(distance) < AREA ? distance : labs(*value) < 0x4000 ? *value : 1);
    }
    return sum;
}

static void fill(uintptr_t address)
{
    if (sigsetjmp(fault_return, 1) == 0)
        *(void **)memset((void *)address, 0, AREA / 2) = landing;
}

// Says whether it ran to its end.
static int probe(uintptr_t address)
{
    if (sigsetjmp(fault_return, 1) != 0)
        return 0;
    __asm__ volatile("wrgsbase %0" : : "r"(gs_base));
    enter_probe(address, other);
    return 1;
}

static void show(const char *name, const char *how, uintptr_t address, long offset, int has_flags)
{
    fill(address);
    fill((uintptr_t)other);
    printf("%s, %s: ", name, how);
    if (probe(address)) {
        printf("ran, %lx\n", digest(final_registers, address));
        return;
    }
    // CPUs differ in which byte of a long operand they touch first.
    long byte = (long)fault_info.si_addr - address;
    printf("SIG%s %d at %+ld, pc %+lld, flags %llx, %lx\n", sigabbrev_np(fault_info.si_signo),
           fault_info.si_code, strstr(name, "sav") || strstr(name, "rstor") ? byte / AREA : byte,
           fault_registers[REG_RIP] - code_address - offset,
           has_flags ? fault_registers[REG_EFL] & ARITHMETIC_FLAGS : 0,
           digest(fault_registers, address));
}

static void try_form(const struct access *access, int form, uintptr_t address, char *copy)
{
    char *start = access->forms[form].start;
    long offset = access->forms[form].instruction - start;
    code_address = (long)start;
    show(access->name, "cold", address, offset, form == 0);
    for (int round = 0; round < HOT; round++) {
        *(void **)good = landing;
        enter_probe((uintptr_t)good, other);
        __asm__ volatile("wrgsbase %0" : : "r"(gs_base));
    }
    show(access->name, "allowed", (uintptr_t)good, offset, form == 0);
    show(access->name, "hot", address, offset, form == 0);
    code_address = (long)memcpy(copy, start, access->forms[form].end - start);
    show(access->name, "self-modifying", address, offset, form == 0);
}

// A page whose code has written to it, so that the translator checks every write made from there.
static char *self_modifying_page(void)
{
    char *page = new_pages(1, ANY_ACCESS);
    ((void (*)(void))memcpy(page, "\xc6\x05\x10\0\0\0\x01\xc3", 8))(); // movb $1, 16(%rip); ret
    return page + 64;
}

int main(void)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    uintptr_t address = ask_for_address();
    sigaltstack(&(stack_t){.ss_sp = malloc(1 << 16), .ss_size = 1 << 16}, NULL);
    catch_faults();
    good = mmap((void *)0x1000000, 8 * AREA, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);
    other = good + 4 * AREA;
    gs_base = (long)other + AREA;
    const int can[] = {
        [ANY] = 1,
        [LOW_ADDRESS] = address >> 32 == 0,
        [AVX2] = __builtin_cpu_supports("avx2"),
        [AVX512] = __builtin_cpu_supports("avx512bw"),
        [MOVDIR64B] = __builtin_cpu_supports("movdir64b"),
    };
    char *copy = self_modifying_page();
    for (struct access *access = __start_accesses; access < __stop_accesses; access++)
        for (int form = 0; form < 2 && can[access->need]; form++)
            try_form(access, form, address, copy);
    return 0;
}

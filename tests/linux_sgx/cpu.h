// The simulated CPU, from cpu.rs. Addresses are the enclave's own, not the EPC's.
#pragma once
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/ucontext.h>

struct enclave;

struct cpu_model {
    uint64_t max_enclave_size, xfrm, attributes, miscselect;
};

struct exception {
    uint64_t vector, error_code, address;
};

enum { VECTOR_DB = 1, VECTOR_UD = 6, VECTOR_GP = 13, VECTOR_PF = 14 };

// A leaf gives 0, its status, or this and the vector of its fault.
enum { LEAF_FAULTED = 0x40000000 };

// `outside` takes the signals of a thread that is not in `cpu_enclu`. `defer` keeps one that ends it.
struct cpu_model cpu_start(bool sgx2, void (*outside)(int, siginfo_t *, ucontext_t *),
                           void (*defer)(const siginfo_t *));
void cpu_catch(int signal);

struct enclave *cpu_new_enclave(void);
void cpu_free_enclave(struct enclave *);

int cpu_ecreate(struct enclave *, const void *secs);
int cpu_eadd(struct enclave *, uint64_t address, uint64_t flags, const void *source);
void cpu_eextend(struct enclave *, uint64_t address);
int cpu_einit(struct enclave *, const void *sigstruct);
void cpu_eaug(struct enclave *, uint64_t address);
int cpu_emodpr(struct enclave *, uint64_t address, uint64_t flags);
int cpu_emodt(struct enclave *, uint64_t address, uint64_t flags);
void cpu_eremove(struct enclave *, uint64_t address);

// The page tables.
void cpu_insert_entry(struct enclave *, uint64_t address, uint64_t prot);
void cpu_protect_entries(struct enclave *, uint64_t start, uint64_t end, uint64_t prot);
void cpu_remove_entries(struct enclave *, uint64_t start, uint64_t end);

// Runs EENTER or ERESUME up to the next exit, and says whether that was an exception.
bool cpu_enclu(struct enclave *, gregset_t registers, uint64_t mask, struct exception *);

// The simulator's own driver. These give 0 or a negative errno.
int simulator_ioctl(struct enclave *, unsigned long request, void *argument);
int simulator_map(struct enclave *, uint64_t start, uint64_t end, int prot, bool is_new);

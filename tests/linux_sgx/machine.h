// What the files of the stand-in kernel use of each other.
#pragma once
#include "cpu.h"
#include "kernel.h"

// One open /dev/sgx_enclave.
struct device {
    struct file file;
    struct enclave *enclave;
    int fd;
    // Empty before ECREATE. `start` leaves out what lies below `vm.mmap_min_addr`.
    uint64_t start, end;
};

// Whether Linux's driver serves the device, and not the simulator's.
extern bool uses_linux;
// While this is set, the C library's functions are themselves.
extern __thread bool in_kernel;
// The device whose ioctl is under way, and the signals that its caller blocks.
extern __thread struct device *ioctl_device;
extern __thread uint64_t callers_mask;

long raw_syscall(long number, long a, long b, long c, long d, long e, long f);
// Blocks all but the fault signals, and gives the old mask.
uint64_t enter_kernel(void);
void leave_kernel(uint64_t mask);

// devices.c
struct device *device_at(uint64_t start, uint64_t end);
void take_reservation(uint64_t base, uint64_t size);

// epc.c
int start_driver(void);

// mm.c. These give 0 or a negative errno.
int map_device(struct device *, uint64_t start, uint64_t end, int prot);
int protect_device(uint64_t start, uint64_t end, int prot);
void unmap_device(uint64_t start, uint64_t end);
void forget_mappings(void);
// Gives the signal that is due, or 0 if the instruction can run again.
int handle_page_fault(const struct exception *);

// signals.c
extern struct cpu_model model;
void start_signals(void);
long set_action(int signal, const void *action, void *old);

// vdso.c
void *vdso(void);
bool fix_up_vdso(greg_t *registers, const struct exception *);

// Preloaded, this gives a program a /dev/sgx_enclave and a vDSO for it, in place of the C library's
// calls on them. __init__.py lists its variables.
#undef _FORTIFY_SOURCE
#include "machine.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/auxv.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#define NEXT(function) ((typeof(function) *)dlsym(RTLD_NEXT, #function))

enum { SGX_MAGIC = 0xa4, SGX_CREATE = 0, LOWEST_ADDRESS = 0x10000 };

bool uses_linux;
__thread bool in_kernel;
__thread struct device *ioctl_device;
__thread uint64_t callers_mask;

// A slot is in use while it has an enclave.
static struct device devices[256];
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static const char *stand_in;
// The addresses that this thread has last reserved.
static __thread uint64_t reserved_start, reserved_end;

#define EACH_DEVICE(it) for (struct device *it = devices; it < devices + sizeof devices / sizeof *it; it++)

long raw_syscall(long number, long a, long b, long c, long d, long e, long f)
{
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

static long with_errno(long result)
{
    return IS_ERR(result) ? errno = -result, -1 : result;
}

// A child has none of its parent's mappings of the device.
static void forget_devices(void)
{
    memset(devices, 0, sizeof devices);
    opening = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    forget_mappings();
}

__attribute__((constructor)) static void start(int count, char **arguments)
{
    in_kernel = true;
    stand_in = getenv("SGX_DEVICE");
    uses_linux = strcmp(getenv("SGX_DRIVER") ?: "", "simulator");
    has_sgx2 = strcmp(getenv("SGX_VERSION") ?: "", "1");
    // The program in an enclave is given Ratel's variables.
    if (count > 1 && (!strcmp(arguments[1], "run") || !strcmp(arguments[1], "profile")))
        unsetenv("LD_PRELOAD");
    vdso();
    start_signals();
    start_driver();
    pthread_atfork(NULL, NULL, forget_devices);
    in_kernel = false;
}

struct device *device_at(uint64_t start, uint64_t end)
{
    EACH_DEVICE(it)
        if (start < it->end && end > it->start)
            return it;
    return NULL;
}

static struct device *device_of(int fd)
{
    EACH_DEVICE(it)
        if (it->enclave && it->fd == fd && fd >= 0)
            return it;
    return NULL;
}

// The driver sees the `open` at the first ioctl, in whichever process has the descriptor by then.
static struct device *open_device(int fd)
{
    pthread_mutex_lock(&opening);
    struct device *device = device_of(fd);
    EACH_DEVICE(it)
        if (!device && !it->enclave) {
            device = it;
            it->fd = fd;
            device_operations->open(NULL, &it->file);
            it->enclave = cpu_new_enclave();
        }
    pthread_mutex_unlock(&opening);
    return device ?: (void *)fatal("too many enclaves");
}

static void release(struct device *device)
{
    uint64_t start = device->start, end = device->end;
    device->start = device->end = 0;
    unmap_device(start, end);
    device_operations->release(NULL, &device->file);
    cpu_free_enclave(device->enclave);
    device->fd = -1;
    __atomic_store_n(&device->enclave, NULL, __ATOMIC_RELEASE);
}

// The simulator wants to reserve the enclave's addresses itself.
void take_reservation(uint64_t base, uint64_t size)
{
    uint64_t start = base ?: LOWEST_ADDRESS;
    if (start >= reserved_start && base + size <= reserved_end)
        munmap((void *)start, base + size - start);
    reserved_end = 0;
}

static long device_ioctl(struct device *device, unsigned long request, void *argument)
{
    // The first two words of a SECS.
    const uint64_t *size_and_base = _IOC_NR(request) == SGX_CREATE ? *(void **)argument : NULL;
    long result;
    if (uses_linux) {
        ioctl_device = device;
        result = device_operations->unlocked_ioctl(&device->file, request, (long)argument);
    } else {
        if (size_and_base)
            take_reservation(size_and_base[1], size_and_base[0]);
        result = simulator_ioctl(device->enclave, request, argument);
    }
    if (size_and_base && !result) {
        device->start = size_and_base[1] ?: LOWEST_ADDRESS;
        device->end = size_and_base[1] + size_and_base[0];
    }
    return result == -ENOIOCTLCMD ? -ENOTTY : result;
}

int ioctl(int fd, unsigned long request, ...)
{
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (in_kernel || _IOC_TYPE(request) != SGX_MAGIC)
        return with_errno(raw_syscall(SYS_ioctl, fd, request, (long)argument, 0, 0, 0));
    long result;
    // As after a stop signal, or a handler with SA_RESTART.
    do {
        callers_mask = enter_kernel();
        result = device_ioctl(open_device(fd), request, argument);
        leave_kernel(callers_mask);
    } while (result == -ERESTARTSYS);
    return with_errno(result);
}

void *mmap(void *address, size_t size, int prot, int flags, int fd, off_t offset)
{
    struct device *device = in_kernel || !(flags & MAP_FIXED) ? NULL : device_of(fd);
    uint64_t start = (uint64_t)address;
    if (!device) {
        long result = raw_syscall(SYS_mmap, start, size, prot, flags, fd, offset);
        if (!in_kernel && prot == PROT_NONE && !IS_ERR(result))
            reserved_start = result, reserved_end = result + size;
        return (void *)with_errno(result);
    }
    uint64_t mask = enter_kernel();
    int result = uses_linux ? map_device(device, start, start + size, prot)
                            : simulator_map(device->enclave, start, start + size, prot, true);
    leave_kernel(mask);
    return (void *)with_errno(result ?: (long)start);
}

int mprotect(void *address, size_t size, int prot)
{
    uint64_t start = (uint64_t)address;
    struct device *device = in_kernel ? NULL : device_at(start, start + size);
    if (!device)
        return with_errno(raw_syscall(SYS_mprotect, start, size, prot, 0, 0, 0));
    uint64_t mask = enter_kernel();
    int result = uses_linux ? protect_device(start, start + size, prot)
                            : simulator_map(device->enclave, start, start + size, prot, false);
    leave_kernel(mask);
    return with_errno(result);
}

// Unlike Linux, this ends an enclave whose addresses are all unmapped, even if its file is still open.
int munmap(void *address, size_t size)
{
    uint64_t start = (uint64_t)address;
    struct device *device = in_kernel ? NULL : device_at(start, start + size);
    if (!device)
        return with_errno(raw_syscall(SYS_munmap, start, size, 0, 0, 0, 0));
    uint64_t mask = enter_kernel();
    if (start <= device->start && start + size >= device->end)
        release(device);
    else if (uses_linux)
        unmap_device(start, start + size);
    else
        cpu_remove_entries(device->enclave, start, start + size);
    leave_kernel(mask);
    return 0;
}

int close(int fd)
{
    struct device *device = in_kernel ? NULL : device_of(fd);
    if (device) {
        uint64_t mask = enter_kernel();
        device->fd = -1;
        if (!device->end)
            release(device);
        leave_kernel(mask);
    }
    return with_errno(raw_syscall(SYS_close, fd, 0, 0, 0, 0, 0));
}

// An enclave lives in this process's memory, so no copy of its descriptor could take it to another.
int fcntl(int fd, int command, ...)
{
    va_list rest;
    va_start(rest, command);
    long argument = va_arg(rest, long);
    va_end(rest);
    if (!in_kernel && command == F_DUPFD_CLOEXEC && device_of(fd))
        return with_errno(-EMFILE);
    return with_errno(raw_syscall(SYS_fcntl, fd, command, argument, 0, 0, 0));
}

// Rust tries `statx` with a null path, which the headers tell the compiler cannot be.
static const char *redirected(const char *volatile path)
{
    return path && !strcmp(path, "/dev/sgx_enclave") ? stand_in : path;
}

long syscall(long number, ...)
{
    long words[6];
    va_list rest;
    va_start(rest, number);
    for (int i = 0; i < 6; i++)
        words[i] = va_arg(rest, long);
    va_end(rest);
    if (!in_kernel && number == SYS_mprotect)
        return mprotect((void *)words[0], words[1], words[2]);
    if (!in_kernel && number == SYS_rt_sigaction)
        return with_errno(set_action(words[0], (void *)words[1], (void *)words[2]));
    if (number == SYS_openat)
        words[1] = (long)redirected((char *)words[1]);
    return with_errno(raw_syscall(number, words[0], words[1], words[2], words[3], words[4], words[5]));
}

int sigaction(int signal, const struct sigaction *action, struct sigaction *old)
{
    if (signal != SIGSEGV && signal != SIGBUS && signal != SIGILL)
        return NEXT(sigaction)(signal, action, old);
    unsigned long before[4], after[4] = {0};
    if (action)
        after[0] = (long)action->sa_handler, after[1] = action->sa_flags, after[3] = action->sa_mask.__val[0];
    set_action(signal, action ? after : NULL, before);
    if (old)
        *old = (struct sigaction){.sa_handler = (void *)before[0], .sa_flags = before[1]};
    return 0;
}

int open(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

int open64(const char *, int, ...) __attribute__((alias("open")));
void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap"), nothrow, leaf));

int stat(const char *path, struct stat *status)
{
    return syscall(SYS_stat, redirected(path), status);
}

int statx(int directory, const char *path, int flags, unsigned mask, struct statx *status)
{
    return syscall(SYS_statx, directory, redirected(path), flags, mask, status);
}

unsigned long getauxval(unsigned long key)
{
    return key == AT_SYSINFO_EHDR ? (unsigned long)vdso() : NEXT(getauxval)(key);
}

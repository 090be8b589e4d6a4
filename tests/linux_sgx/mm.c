// The mappings of the device, as Linux keeps them: they split, and never merge.
#include "machine.h"

enum { MAX_MAP_COUNT = 65530 };
enum { FAULT_PRESENT = 1, FAULT_WRITE = 2, FAULT_EPCM = 0x8000 };

// `mmap` may go two past the limit, as it may in Linux.
static struct vm_area_struct *vmas[MAX_MAP_COUNT + 3];
static struct mm_struct mm = {PTHREAD_RWLOCK_INITIALIZER, vmas, 0};
static struct task_struct task = {&mm, 0};

struct task_struct *const current = &task;
struct vm_area_struct ordinary_memory = {.vm_flags = VM_MAYEXEC};
const struct file_operations *device_operations;

void forget_mappings(void)
{
    mm = (struct mm_struct){PTHREAD_RWLOCK_INITIALIZER, vmas, 0};
}

// The first that ends above `address`.
static size_t index_from(uint64_t address)
{
    size_t low = 0, high = mm.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (vmas[middle]->vm_end > address)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

struct vm_area_struct *vma_lookup(struct mm_struct *space, unsigned long address)
{
    size_t index = index_from(address);
    return index < space->count && vmas[index]->vm_start <= address ? vmas[index] : NULL;
}

static void insert(struct vm_area_struct vma)
{
    size_t index = index_from(vma.vm_start);
    memmove(vmas + index + 1, vmas + index, (mm.count++ - index) * sizeof *vmas);
    *(vmas[index] = malloc(sizeof vma)) = vma;
}

static void split(uint64_t address)
{
    struct vm_area_struct *lower = vma_lookup(&mm, address);
    if (lower && lower->vm_start != address) {
        struct vm_area_struct upper = *lower;
        lower->vm_end = upper.vm_start = address;
        upper.vm_ops->open(&upper);
        insert(upper);
    }
}

static void remove_range(uint64_t start, uint64_t end)
{
    split(start);
    split(end);
    size_t first = index_from(start), last = index_from(end);
    for (size_t i = first; i < last; i++) {
        cpu_remove_entries(vmas[i]->enclave, vmas[i]->vm_start, vmas[i]->vm_end);
        free(vmas[i]);
    }
    memmove(vmas + first, vmas + last, (mm.count - last) * sizeof *vmas);
    mm.count -= last - first;
}

void unmap_device(uint64_t start, uint64_t end)
{
    pthread_rwlock_wrlock(&mm.lock);
    remove_range(start, end);
    pthread_rwlock_unlock(&mm.lock);
}

int map_device(struct device *device, uint64_t start, uint64_t end, int prot)
{
    struct vm_area_struct vma = {start, end, prot, &mm, NULL, NULL, device->enclave};
    pthread_rwlock_wrlock(&mm.lock);
    int result = mm.count > MAX_MAP_COUNT ? -ENOMEM : device_operations->mmap(&device->file, &vma);
    if (!result) {
        remove_range(start, end);
        insert(vma);
    }
    pthread_rwlock_unlock(&mm.lock);
    return result;
}

int protect_device(uint64_t start, uint64_t end, int prot)
{
    int result = 0;
    pthread_rwlock_wrlock(&mm.lock);
    for (size_t i; !result && (i = index_from(start)) < mm.count && start < end && vmas[i]->vm_start < end;) {
        struct vm_area_struct *vma = vmas[i];
        uint64_t from = start > vma->vm_start ? start : vma->vm_start;
        unsigned long flags = (vma->vm_flags & ~VM_ACCESS_FLAGS) | prot;
        start = min(end, vma->vm_end);
        result = vma->vm_ops->mprotect(vma, from, start, flags);
        if (result || flags == vma->vm_flags)
            continue;
        if (mm.count >= MAX_MAP_COUNT) {
            result = -ENOMEM;
        } else {
            split(from);
            split(start);
            vma_lookup(&mm, from)->vm_flags = flags;
            cpu_protect_entries(vma->enclave, from, start, prot);
        }
    }
    pthread_rwlock_unlock(&mm.lock);
    return result;
}

vm_fault_t vmf_insert_pfn(struct vm_area_struct *vma, unsigned long address, unsigned long frame)
{
    (void)frame;
    cpu_insert_entry(vma->enclave, address, vma->vm_flags & VM_ACCESS_FLAGS);
    return VM_FAULT_NOPAGE;
}

void zap_vma_ptes(struct vm_area_struct *vma, unsigned long address, unsigned long size)
{
    cpu_remove_entries(vma->enclave, address, address + size);
}

int handle_page_fault(const struct exception *fault)
{
    int signal = SIGSEGV;
    mmap_read_lock(&mm);
    struct vm_fault request = {vma_lookup(&mm, fault->address), fault->address & PAGE_MASK};
    if (request.vma && !(fault->error_code & FAULT_EPCM)) {
        unsigned long flags = request.vma->vm_flags;
        bool is_allowed = fault->error_code & FAULT_WRITE
                              ? flags & VM_WRITE
                              : !(fault->error_code & FAULT_PRESENT) && flags & VM_ACCESS_FLAGS;
        if (is_allowed)
            signal = request.vma->vm_ops->fault(&request) == VM_FAULT_NOPAGE ? 0 : SIGBUS;
    }
    mmap_read_unlock(&mm);
    return signal;
}

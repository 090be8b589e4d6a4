// The part of the kernel that its SGX driver uses. It is included before each of the driver's files,
// in place of the kernel's own headers. Pages are never swapped, and a process has one address space.
#pragma once
#include <errno.h>
#include <linux/types.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef __u8 u8;
typedef __u16 u16;
typedef __u32 u32;
typedef __u64 u64;
typedef unsigned long pgoff_t, pte_t, cpumask_t;
typedef unsigned gfp_t, vm_fault_t;
typedef pthread_mutex_t spinlock_t;

#define __user
#define __init
#define __packed __attribute__((packed))
#define __aligned(bytes) __attribute__((aligned(bytes)))
#define unlikely(condition) (condition)
#define BUILD_BUG_ON(condition) _Static_assert(!(condition), #condition)
#define container_of(part, type, field) ((type *)((char *)(part)-offsetof(type, field)))
#define min(a, b) ((a) < (b) ? (a) : (b))
#define _ASM_EXTABLE_TYPE(...)
#define NOTHING(...) ((void)0)
#define NEVER(type, name) ((type)fatal(name " is only for swapping and debugging"))

// What the kernel would warn of fails the test.
_Noreturn long fatal(const char *cause);
#define WARN_ONCE(condition, ...) ((condition) ? fatal("the driver warns of " #condition) : 0)
#define WARN_ON_ONCE(condition) WARN_ONCE(condition)
#define pr_warn(text, ...) fatal(text)
#define pr_err_once(text, ...) fatal(text)
#define pr_info(text, ...) fatal(text)
#define pr_debug NOTHING

// Numbers and bits.
#define PAGE_SIZE 4096UL
#define PAGE_MASK (-PAGE_SIZE)
#define PFN_DOWN(address) ((address) / PAGE_SIZE)
#define PFN_PHYS(number) ((number)*PAGE_SIZE)
#define BIT(number) (1UL << (number))
#define BIT_ULL BIT
#define GENMASK(high, low) (~0UL >> (63 - (high)) & -BIT(low))
#define GENMASK_ULL GENMASK
#define IS_ALIGNED(value, unit) ((value) % (unit) == 0)
#define ALIGN_DOWN(value, unit) ((value) - (value) % (unit))
#define is_power_of_2(value) (__builtin_popcountl(value) == 1)
#define DECLARE_BITMAP(name, bits) unsigned long name[(bits) / 64]
#define WORD_OF(bit, words) ((words) + (bit) / 64)
#define test_bit(bit, words) (__atomic_load_n(WORD_OF(bit, words), __ATOMIC_SEQ_CST) >> (bit) % 64 & 1)
#define set_bit(bit, words) __sync_fetch_and_or(WORD_OF(bit, words), BIT((bit) % 64))
#define clear_bit(bit, words) __sync_fetch_and_and(WORD_OF(bit, words), ~BIT((bit) % 64))
#define test_and_set_bit(bit, words) (set_bit(bit, words) >> (bit) % 64 & 1)
#define find_first_zero_bit(...) NEVER(int, "a slot of a version array")

enum { ERESTARTSYS = 512, ENOIOCTLCMD = 515, X86_TRAP_PF = 14 };
#define ERR_PTR(error) ((void *)(long)(error))
#define ERR_CAST(pointer) ((void *)(pointer))
#define PTR_ERR(pointer) ((long)(pointer))
#define IS_ERR(pointer) ((unsigned long)(pointer) >= -4095UL)

// Memory.
enum { GFP_KERNEL };
#define kzalloc(size, flags) calloc(1, size)
#define kmalloc(size, flags) malloc(size)
#define kfree free
#define copy_from_user(to, from, size) (memcpy(to, from, size), 0)
#define copy_to_user copy_from_user
void *memchr_inv(const void *start, int byte, size_t size);

struct page;
#define get_user_pages(address, count, flags, pages) (*(pages) = (struct page *)(address), 1)
#define kmap_local_page(page) ((void *)(page))
#define kunmap_local NOTHING
#define get_page NOTHING
#define put_page NOTHING
#define set_page_dirty NOTHING

// Lists.
struct list_head {
    struct list_head *next, *prev;
};
void list_add(struct list_head *entry, struct list_head *head);
void list_del(struct list_head *entry);
#define INIT_LIST_HEAD(head) ((head)->next = (head)->prev = (head))
#define list_empty(head) ((head)->next == (head))
#define list_move(entry, head) (list_del(entry), list_add(entry, head))
#define list_first_entry(head, type, field) container_of((head)->next, type, field)
#define list_for_each_entry(it, head, field)                                                       \
    for (struct list_head *at_ = (head)->next;                                                     \
         at_ != (head) && (it = container_of(at_, typeof(*it), field)); at_ = at_->next)
#define list_for_each_entry_rcu list_for_each_entry
#define list_add_rcu list_add
#define list_del_rcu list_del

// A sparse array, which can be read without a lock.
struct xarray {
    void *root;
};
struct xa_state {
    struct xarray *array;
    unsigned long next;
};
void *xa_load(struct xarray *, unsigned long index);
int xa_insert(struct xarray *, unsigned long index, void *entry, gfp_t);
void xa_erase(struct xarray *, unsigned long index);
void xa_destroy(struct xarray *);
void *xas_take_next(struct xa_state *, unsigned long last);
enum { XA_CHECK_SCHED = 4096 };
#define xa_init(array) ((array)->root = NULL)
#define XA_STATE(name, array, first) struct xa_state name = {array, first}
#define xas_for_each(state, entry, last) while ((entry = xas_take_next(state, last)))
#define xas_lock NOTHING
#define xas_unlock NOTHING
#define xas_pause NOTHING

// Locks and counts.
struct mutex {
    pthread_mutex_t inner;
};
#define mutex_init(lock) pthread_mutex_init(&(lock)->inner, NULL)
#define mutex_lock(lock) pthread_mutex_lock(&(lock)->inner)
#define mutex_unlock(lock) pthread_mutex_unlock(&(lock)->inner)
#define spin_lock_init(lock) pthread_mutex_init(lock, NULL)
#define spin_lock pthread_mutex_lock
#define spin_unlock pthread_mutex_unlock
#define smp_rmb __sync_synchronize
#define smp_wmb __sync_synchronize

struct srcu_struct {
};
#define init_srcu_struct(srcu) 0
#define srcu_read_lock(srcu) 0
#define srcu_read_unlock(srcu, index) ((void)(index))
#define synchronize_srcu NOTHING
#define cleanup_srcu_struct NOTHING

struct kref {
    int count;
};
#define kref_init(ref) ((ref)->count = 1)
#define kref_get(ref) __sync_fetch_and_add(&(ref)->count, 1)
#define kref_put(ref, release) (__sync_sub_and_fetch(&(ref)->count, 1) ? (void)0 : release(ref))

// The address space.
enum { VM_READ = 1, VM_WRITE = 2, VM_EXEC = 4, VM_ACCESS_FLAGS = 7, VM_MAYEXEC = 0x40 };
enum { VM_PFNMAP = 0x400, VM_IO = 0x4000, VM_DONTEXPAND = 0x40000, VM_DONTDUMP = 0x4000000 };
enum { VM_NORESERVE, VM_FAULT_OOM, VM_FAULT_SIGBUS, VM_FAULT_NOPAGE = 0x100 };
#define _calc_vm_trans(value, from, to) ((value) & (from) ? (to) : 0)
#define calc_vm_prot_bits(prot, key) ((prot)&VM_ACCESS_FLAGS)

struct mm_struct {
    pthread_rwlock_t lock;
    // In rising order.
    struct vm_area_struct **vmas;
    size_t count;
};
struct vm_area_struct {
    unsigned long vm_start, vm_end, vm_flags;
    struct mm_struct *vm_mm;
    const struct vm_operations_struct *vm_ops;
    void *vm_private_data;
    struct enclave *enclave;
};
struct vm_fault {
    struct vm_area_struct *vma;
    unsigned long address;
};
struct vm_operations_struct {
    vm_fault_t (*fault)(struct vm_fault *);
    int (*mprotect)(struct vm_area_struct *, unsigned long, unsigned long, unsigned long);
    void (*open)(struct vm_area_struct *);
    int (*access)(struct vm_area_struct *, unsigned long, void *, int, int);
};
// This sees only mappings of the device. `find_vma` is for the source of new pages.
struct vm_area_struct *vma_lookup(struct mm_struct *, unsigned long address);
#define find_vma(mm, address) (&ordinary_memory)
extern struct vm_area_struct ordinary_memory;
vm_fault_t vmf_insert_pfn(struct vm_area_struct *, unsigned long address, unsigned long frame);
void zap_vma_ptes(struct vm_area_struct *, unsigned long address, unsigned long size);
#define vm_flags_set(vma, flags) ((vma)->vm_flags |= (flags))
#define mmap_read_lock(mm) pthread_rwlock_rdlock(&(mm)->lock)
#define mmap_read_unlock(mm) pthread_rwlock_unlock(&(mm)->lock)
#define mmap_assert_write_locked NOTHING
#define mmget_not_zero(mm) true
#define mmput_async NOTHING
#define mm_get_unmapped_area(...) NEVER(unsigned long, "a mapping with no address")
#define apply_to_page_range(mm, address, size, function, data) ((void)(function), 0)
#define pte_young(entry) 0
#define pte_mkold(entry) (entry)
#define set_pte_at NOTHING

struct mmu_notifier {
    const struct mmu_notifier_ops *ops;
};
struct mmu_notifier_ops {
    void (*release)(struct mmu_notifier *, struct mm_struct *);
    void (*free_notifier)(struct mmu_notifier *);
};
#define __mmu_notifier_register(notifier, mm) 0
#define mmu_notifier_unregister NOTHING
#define mmu_notifier_put NOTHING

// The calling thread, and the CPUs. The simulator has no TLB to flush.
enum { READ_IMPLIES_EXEC = 0x400000 };
extern struct task_struct {
    struct mm_struct *mm;
    unsigned personality;
} *const current;
bool signal_pending(struct task_struct *);
#define need_resched() false
#define cond_resched NOTHING
#define msleep_interruptible NOTHING
#define preempt_disable NOTHING
#define preempt_enable NOTHING
#define cpumask_clear NOTHING
#define cpumask_or NOTHING
#define on_each_cpu_mask NOTHING

extern bool has_sgx2;
void cpuid_count(unsigned leaf, unsigned subleaf, unsigned *, unsigned *, unsigned *, unsigned *);
#define X86_FEATURE_SGX2 has_sgx2
#define X86_FEATURE_SGX_LC true
#define X86_FEATURE_OSXSAVE true
#define cpu_feature_enabled(feature) (feature)

// The hash of the signer's key goes only to a register that the simulator does without.
struct crypto_shash;
#define SHASH_DESC_ON_STACK(name, algorithm) struct { struct crypto_shash *tfm; } name[1]
#define crypto_alloc_shash(...) NULL
#define crypto_shash_digest(descriptor, ...) ((void)(descriptor), 0)
#define crypto_free_shash NOTHING

// Files.
struct inode;
struct mem_cgroup;
struct file {
    void *private_data;
    struct address_space *f_mapping;
};
struct file_operations {
    void *owner;
    int (*open)(struct inode *, struct file *);
    int (*release)(struct inode *, struct file *);
    long (*unlocked_ioctl)(struct file *, unsigned, unsigned long);
    int (*mmap)(struct file *, struct vm_area_struct *);
    unsigned long (*get_unmapped_area)(struct file *, unsigned long, unsigned long, unsigned long,
                                       unsigned long);
};
struct miscdevice {
    int minor;
    const char *name, *nodename;
    const struct file_operations *fops;
};
enum { MISC_DYNAMIC_MINOR = 255 };
#define THIS_MODULE NULL
extern const struct file_operations *device_operations;
#define misc_register(device) (device_operations = (device)->fops, 0)
#define shmem_file_setup(name, size, flags) ((void)(size), calloc(1, sizeof(struct file)))
#define fput free
#define file_inode(file) NEVER(struct inode *, "the backing file")
#define shmem_truncate_range(inode, ...) ((void)(inode))
#define mapping_gfp_mask(mapping) 0
#define shmem_read_mapping_page_gfp(...) NEVER(struct page *, "the backing file")
#define get_mem_cgroup_from_mm(mm) NULL
#define set_active_memcg(group) (group)
#define mem_cgroup_put NOTHING

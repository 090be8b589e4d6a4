// The EPC's allocator, and the ENCLS leaves. The simulator knows a page by its address in the enclave,
// and the driver by its place in the EPC.
#include "machine.h"

#include "driver.h"
#include "encl.h"
#include "leaves.h"

#include <sys/syscall.h>

enum { EPC_PAGES = 1 << 21 };

struct sgx_epc_section sgx_epc_sections[SGX_MAX_EPC_SECTIONS];

static struct epcm_entry {
    struct enclave *enclave;
    // 0 for a SECS or a version array.
    uint64_t address;
} *epcm;

static pthread_mutex_t allocating = PTHREAD_MUTEX_INITIALIZER;
static struct list_head free_pages;
static size_t pages_used;
// With SGX_RESTARTS=N, a signal seems to come during every Nth wait for a free page.
static unsigned long restart_interval, waits;

static void *reserve(size_t size)
{
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static void lock_allocator(void)
{
    pthread_mutex_lock(&allocating);
}

static void unlock_allocator(void)
{
    pthread_mutex_unlock(&allocating);
}

int start_driver(void)
{
    sgx_epc_sections[0].pages = reserve(EPC_PAGES * sizeof(struct sgx_epc_page));
    epcm = reserve(EPC_PAGES * sizeof *epcm);
    INIT_LIST_HEAD(&free_pages);
    restart_interval = strtoul(getenv("SGX_RESTARTS") ?: "0", NULL, 10);
    pthread_atfork(lock_allocator, unlock_allocator, unlock_allocator);
    return sgx_drv_init();
}

struct sgx_epc_page *sgx_alloc_epc_page(void *owner, bool may_wait)
{
    struct sgx_epc_page *page = ERR_PTR(-ENOMEM);
    lock_allocator();
    if (may_wait && restart_interval && ++waits % restart_interval == 0) {
        page = ERR_PTR(-ERESTARTSYS);
    } else if (!list_empty(&free_pages)) {
        page = list_first_entry(&free_pages, struct sgx_epc_page, list);
        list_del(&page->list);
    } else if (pages_used < EPC_PAGES) {
        page = sgx_epc_sections[0].pages + pages_used++;
    }
    unlock_allocator();
    if (!IS_ERR(page))
        page->owner = owner;
    return page;
}

void sgx_free_epc_page(struct sgx_epc_page *page)
{
    lock_allocator();
    list_add(&page->list, &free_pages);
    unlock_allocator();
}

void sgx_mark_page_reclaimable(struct sgx_epc_page *page)
{
    page->flags |= SGX_EPC_PAGE_RECLAIMER_TRACKED;
}

int sgx_unmark_page_reclaimable(struct sgx_epc_page *page)
{
    page->flags &= ~SGX_EPC_PAGE_RECLAIMER_TRACKED;
    return 0;
}

void sgx_reclaim_direct(void) {}

bool current_is_ksgxd(void)
{
    return false;
}

void sgx_update_lepubkeyhash(u64 *hash)
{
    (void)hash;
}

// There is no /dev/sgx_provision.
int sgx_set_attribute(unsigned long *allowed, unsigned fd)
{
    (void)allowed, (void)fd;
    return -EINVAL;
}

bool signal_pending(struct task_struct *task)
{
    uint64_t pending = 0;
    (void)task;
    raw_syscall(SYS_rt_sigpending, (long)&pending, sizeof pending, 0, 0, 0, 0);
    return pending & ~callers_mask;
}

static struct epcm_entry *entry_of(const void *in_epc)
{
    return &epcm[PFN_DOWN((uint64_t)in_epc)];
}

int leaf_ecreate(struct sgx_pageinfo *info, void *secs)
{
    const struct sgx_secs *source = (void *)info->contents;
    *entry_of(secs) = (struct epcm_entry){ioctl_device->enclave, 0};
    take_reservation(source->base, source->size);
    return cpu_ecreate(ioctl_device->enclave, source);
}

int leaf_eadd(struct sgx_pageinfo *info, void *page)
{
    struct enclave *enclave = entry_of((void *)info->secs)->enclave;
    const struct sgx_secinfo *secinfo = (void *)info->metadata;
    int status = cpu_eadd(enclave, info->addr, secinfo->flags, (void *)info->contents);
    if (!status)
        *entry_of(page) = (struct epcm_entry){enclave, info->addr};
    return status;
}

int leaf_eextend(void *secs, void *chunk)
{
    cpu_eextend(entry_of(secs)->enclave, entry_of(chunk)->address + (uint64_t)chunk % PAGE_SIZE);
    return 0;
}

int leaf_einit(void *sigstruct, void *token, void *secs)
{
    (void)token;
    return cpu_einit(entry_of(secs)->enclave, sigstruct);
}

int leaf_eaug(struct sgx_pageinfo *info, void *page)
{
    *entry_of(page) = (struct epcm_entry){entry_of((void *)info->secs)->enclave, info->addr};
    cpu_eaug(entry_of(page)->enclave, info->addr);
    return 0;
}

int leaf_emodpr(struct sgx_secinfo *secinfo, void *page)
{
    return cpu_emodpr(entry_of(page)->enclave, entry_of(page)->address, secinfo->flags);
}

int leaf_emodt(struct sgx_secinfo *secinfo, void *page)
{
    return cpu_emodt(entry_of(page)->enclave, entry_of(page)->address, secinfo->flags);
}

int leaf_eremove(void *page)
{
    if (entry_of(page)->address)
        cpu_eremove(entry_of(page)->enclave, entry_of(page)->address);
    *entry_of(page) = (struct epcm_entry){NULL, 0};
    return 0;
}

// The kernel's lists and sparse arrays.
#include "machine.h"

// Four levels cover every page of the address space.
enum { LEVELS = 4, LEVEL_BITS = 9, SLOTS = 1 << LEVEL_BITS };

long fatal(const char *cause)
{
    fprintf(stderr, "stand-in kernel: %s\n", cause);
    abort();
}

void *memchr_inv(const void *start, int byte, size_t size)
{
    for (const u8 *at = start; size--; at++)
        if (*at != byte)
            return (void *)at;
    return NULL;
}

void list_add(struct list_head *entry, struct list_head *head)
{
    *entry = (struct list_head){head->next, head};
    head->next = head->next->prev = entry;
}

void list_del(struct list_head *entry)
{
    entry->prev->next = entry->next;
    entry->next->prev = entry->prev;
}

// The slot for `index`, or the first empty one on the way there. That stands for 2^`bits` indices.
static void **walk(struct xarray *array, unsigned long index, int *bits)
{
    void **slot = &array->root, **node;
    for (*bits = LEVELS * LEVEL_BITS; *bits && (node = __atomic_load_n(slot, __ATOMIC_ACQUIRE));) {
        *bits -= LEVEL_BITS;
        slot = node + (index >> *bits) % SLOTS;
    }
    return slot;
}

void *xa_load(struct xarray *array, unsigned long index)
{
    int bits;
    void **slot = walk(array, index, &bits);
    return bits ? NULL : __atomic_load_n(slot, __ATOMIC_ACQUIRE);
}

// The driver changes the array only under its own lock.
int xa_insert(struct xarray *array, unsigned long index, void *entry, gfp_t flags)
{
    (void)flags;
    for (int bits;;) {
        void **slot = walk(array, index, &bits);
        if (*slot)
            return -EBUSY;
        __atomic_store_n(slot, bits ? calloc(SLOTS, sizeof(void *)) : entry, __ATOMIC_RELEASE);
        if (!bits)
            return 0;
    }
}

void xa_erase(struct xarray *array, unsigned long index)
{
    int bits;
    __atomic_store_n(walk(array, index, &bits), NULL, __ATOMIC_RELEASE);
}

static void free_node(void **node, int levels)
{
    for (int i = 0; node && levels > 1 && i < SLOTS; i++)
        free_node(node[i], levels - 1);
    free(node);
}

void xa_destroy(struct xarray *array)
{
    free_node(array->root, LEVELS);
}

void *xas_take_next(struct xa_state *state, unsigned long last)
{
    while (state->next <= last) {
        int bits;
        void *entry = *walk(state->array, state->next, &bits);
        state->next = (state->next | (BIT(bits) - 1)) + 1;
        if (entry)
            return entry;
    }
    return NULL;
}

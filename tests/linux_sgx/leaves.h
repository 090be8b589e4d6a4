// Sends the driver's ENCLS leaves to epc.c. It is included after the driver's own header for them.
#pragma once

struct sgx_pageinfo;
struct sgx_secinfo;
int leaf_ecreate(struct sgx_pageinfo *, void *secs);
int leaf_eadd(struct sgx_pageinfo *, void *page);
int leaf_eextend(void *secs, void *chunk);
int leaf_einit(void *sigstruct, void *token, void *secs);
int leaf_eaug(struct sgx_pageinfo *, void *page);
int leaf_emodpr(struct sgx_secinfo *, void *page);
int leaf_emodt(struct sgx_secinfo *, void *page);
int leaf_eremove(void *page);

#define __ecreate leaf_ecreate
#define __eadd leaf_eadd
#define __eextend leaf_eextend
#define __einit leaf_einit
#define __eaug leaf_eaug
#define __emodpr leaf_emodpr
#define __emodt leaf_emodt
#define __eremove leaf_eremove
// With no TLB there is nothing to track, and with no swapping no use for a version array.
#define __etrack(secs) ((void)(secs), 0)
#define __epa(page) 0

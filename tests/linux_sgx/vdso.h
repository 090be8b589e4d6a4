// What vsgx.S needs of the kernel's headers.
#define __ASSEMBLY__
#define SYM_FUNC_START(name) .globl name; .type name, @function; name:
#define SYM_FUNC_END(name) .size name, . - name
#define RET ret

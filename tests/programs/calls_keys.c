// Keys, in keyrings that end with this process.
#include "report.h"
#include <linux/keyctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define keyctl(...) syscall(SYS_keyctl, __VA_ARGS__)

int main(void)
{
    char text[128] = "";
    CHECK(keyctl(KEYCTL_JOIN_SESSION_KEYRING, NULL) > 0);
    long own = keyctl(KEYCTL_GET_KEYRING_ID, KEY_SPEC_PROCESS_KEYRING, 1);
    long ring = syscall(SYS_add_key, "keyring", "ring", NULL, 0L, own);
    long key = syscall(SYS_add_key, "user", "name", "first", 5L, own);
    CHECK(own > 0 && ring > 0 && key > 0);
    CHECK(syscall(SYS_request_key, "user", "name", NULL, 0) == key);
    SHOW(syscall(SYS_request_key, "user", "no such name", NULL, 0));

    SHOW(keyctl(KEYCTL_UPDATE, key, "second", 6L));
    SHOW(keyctl(KEYCTL_READ, key, NULL, 0L));
    SHOW(keyctl(KEYCTL_READ, key, text, sizeof text));
    puts(text);
    SHOW(keyctl(KEYCTL_SETPERM, key, 0x3f3f0000));
    SHOW(keyctl(KEYCTL_DESCRIBE, key, text, 4L));
    puts(text);
    SHOW(keyctl(KEYCTL_DESCRIBE, key, text, sizeof text));
    puts(text);

    SHOW(keyctl(KEYCTL_SEARCH, ring, "user", "name", 0));
    SHOW(keyctl(KEYCTL_LINK, key, ring));
    CHECK(keyctl(KEYCTL_SEARCH, ring, "user", "name", 0) == key);
    SHOW(keyctl(KEYCTL_UNLINK, key, ring));
    SHOW(keyctl(KEYCTL_MOVE, key, own, ring, 0));
    SHOW(keyctl(KEYCTL_READ, ring, text, sizeof text));
    SHOW(keyctl(KEYCTL_SET_TIMEOUT, key, 1000));
    SHOW(keyctl(KEYCTL_REVOKE, key));
    SHOW(keyctl(KEYCTL_READ, key, text, sizeof text));
    SHOW(keyctl(KEYCTL_CLEAR, ring));
    SHOW(keyctl(KEYCTL_INVALIDATE, ring));
    return 0;
}

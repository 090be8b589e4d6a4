// `without_bypass COMMAND...` runs the command with speculative store bypass disabled, as it is in
// any enclave.
#include "timing.h"
#include <sys/prctl.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    CHECK(argc > 1);
    CHECK(prctl(PR_SET_SPECULATION_CTRL, PR_SPEC_STORE_BYPASS, PR_SPEC_DISABLE, 0, 0) == 0);
    execvp(argv[1], argv + 1);
    perror(argv[1]);
    return 127;
}

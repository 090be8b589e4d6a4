# shellcheck shell=bash
# What every line of programs.txt starts with.
set -euo pipefail
trap 'kill $(jobs -p) 2>&- || true' EXIT
umask 022
chmod +x hello
mkdir empty

export UUID=01234567-89ab-cdef-0123-456789abcdef
export E2FSPROGS_FAKE_TIME=1000000000 SOURCE_DATE_EPOCH=1000000000
terminal_script=$(dirname "${BASH_SOURCE[0]}")/terminal.py

# Skips the line if this machine cannot run the command.
need() {
    "$@" &>/dev/null && return
    echo "this machine cannot run: $*" >&2
    exit 77
}

# Runs a command on a new terminal, at which stdin is typed.
terminal() {
    python3 -IS "$terminal_script" "$@"
}

# Starts a process that sleeps until the line ends, through the command in "$@" if there is one.
sleeper() {
    "$@" sleep 200 &>/dev/null &
    SLEEPER=$!
    until [[ $(<"/proc/$SLEEPER/stat") == *'(sleep) S'* ]]; do
        sleep 0.01
    done
}

# Makes `disk`, an image of a file system.
ext2() {
    mke2fs -q -t ext2 -U "$UUID" -E "hash_seed=$UUID" disk 1M >/dev/null
}

# Makes `wtmp`, a record of a boot and two logins.
logins() {
    printf '[%s] [%05d] [%-4s] [%s] [%s] [%s] [0.0.0.0] [2001-09-09T%s:00,000000+00:00]\n' \
        2 0 '~~' reboot '~' 6.1.0 01:00 \
        7 1 ts/1 ada tty61 here 02:00 \
        7 1 ts/2 brian tty62 there 03:00 | utmpdump --reverse >wtmp 2>/dev/null
}

# Makes `tree` the contents of a Debian package.
package() {
    mkdir tree/DEBIAN
    printf '%s\n' 'Package: demo' 'Version: 1' 'Architecture: all' 'Maintainer: Nobody' \
        'Description: demo' >tree/DEBIAN/control
}

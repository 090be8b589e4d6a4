# shellcheck shell=bash
# Set-up that the scripts share. Each function installs only what is missing.

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
target=$(realpath --canonicalize-missing "${CARGO_TARGET_DIR:-$root/target}")
venv=$target/venv
rust_version=1.95.0

# These have no `std`, so they cannot share a Cargo run with the host's crates.
enclave_crates=(ratel-runtime ratel-stub ratel-monitors)
# shellcheck disable=SC2034 # for the scripts that source this file
host_crates=(--workspace "${enclave_crates[@]/#/--exclude=}")

say() {
    echo "ratel: $*" >&2
}

# Runs a command, and says how long it took. `set -e` ends the script if it fails.
phase() {
    local start=$SECONDS
    "${@:2}"
    say "$(printf '%d:%02d' $(((SECONDS - start) / 60)) $(((SECONDS - start) % 60))) for $1"
}

has() {
    command -v "$1" >/dev/null
}

# Whether this machine has what a Debian package provides, from whatever source.
provided() {
    [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$1" 2>/dev/null) == installed* ]] &&
        return
    case $1 in
        binutils) has strip ;;
        busybox-static) has busybox && ! ldd "$(command -v busybox)" &>/dev/null ;;
        bubblewrap) has bwrap ;;
        ca-certificates) [[ -d /etc/ssl/certs ]] ;;
        default-jdk-headless) has javac ;;
        dpkg-dev) has dpkg-shlibdeps ;;
        golang-go) has go ;;
        libc6-dev) [[ -f /usr/include/stdio.h ]] ;;
        libssl-dev) [[ -f /usr/include/openssl/ssl.h ]] ;;
        musl-tools) has musl-gcc ;;
        nodejs) has node ;;
        python3) [[ -x /usr/bin/python3 ]] ;;
        python3-venv) python3 -c 'import ensurepip' &>/dev/null ;;
        time) [[ -x /usr/bin/time ]] ;;
        xz-utils) has xz ;;
        *) has "$1" ;;
    esac
}

need_packages() {
    local package missing=()
    for package; do
        provided "$package" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0

    local install=(apt-get install -y --no-install-recommends "${missing[@]}")
    if ! has apt-get; then
        say "install your system's equivalents of these Debian packages: ${missing[*]}"
        exit 125
    elif ((EUID != 0)); then
        say "some packages are missing. Run this line, then try again:"
        echo "sudo apt-get update && sudo ${install[*]}" >&2
        exit 125
    fi
    say "installing ${missing[*]}"
    apt-get update
    DEBIAN_FRONTEND=noninteractive "${install[@]}"
}

rust_is_recent() {
    local found
    found=$(cargo --version 2>/dev/null) &&
        printf '%s\n' "cargo $rust_version" "$found" | sort --version-sort --check=quiet
}

need_rust() {
    rust_is_recent && return
    PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
    rust_is_recent && return
    if ! has rustup; then
        need_packages curl ca-certificates
        say "installing rustup in ${CARGO_HOME:-$HOME/.cargo}"
        curl --proto '=https' --fail --silent --show-error https://sh.rustup.rs |
            sh -s -- -y --no-modify-path --default-toolchain none
    fi
    # The user's default toolchain stays as it is.
    export RUSTUP_TOOLCHAIN=$rust_version
    if ! rustup toolchain list | grep "^$rust_version-" >/dev/null; then
        say "installing Rust $rust_version"
        rustup toolchain install "$rust_version" --profile minimal --no-self-update
    fi
}

# Enters the repository, and installs the build tools and the packages in "$@". They are asked for
# together, so that a user without root gets one line to run.
prepare() {
    cd "$root" || exit
    export CARGO_TARGET_DIR=$target
    need_packages binutils cmake g++ gcc libc6-dev make perl "$@"
    need_rust
}

# Installs scripts/requirements-$1.txt in the virtual environment, and puts that on the PATH.
need_python_tools() {
    local pins=$root/scripts/requirements-$1.txt
    if ! cmp --silent "$pins" "$venv/installed-$1.txt"; then
        say "installing Python tools in $venv"
        python3 -m venv "$venv"
        "$venv/bin/pip" install --quiet --disable-pip-version-check --requirement "$pins"
        cp "$pins" "$venv/installed-$1.txt"
    fi
    PATH=$venv/bin:$PATH
}

# Debian has no .NET. Without micromamba, its test is skipped.
need_dotnet() {
    has micromamba || return 0
    if [[ ! -x $target/dotnet/lib/dotnet/dotnet ]]; then
        say "installing .NET in $target/dotnet"
        micromamba create --quiet --yes --prefix "$target/dotnet" --channel conda-forge \
            dotnet-sdk=10.0.100 dotnet-aspnetcore=10.0.0
    fi
    PATH=$target/dotnet/lib/dotnet:$PATH
}

# Debian's Python is too old to write perf maps. Without micromamba, that test is skipped.
need_new_python() {
    has micromamba || return 0
    if [[ ! -x $target/python/bin/python3 ]]; then
        say "installing Python 3.13 in $target/python"
        micromamba create --quiet --yes --prefix "$target/python" --channel conda-forge python=3.13.16
    fi
}

# Users never run this build, and these two crates take most of its time to optimise.
# shellcheck disable=SC2054 # the braces hold a comma
build_with_test_hooks=(cargo build --release --locked --features test-hooks
    --config=profile.release.package.{ratel,ratel-profiler}.opt-level=1)

# Builds `ratel` and `ratel-test-build`. Cargo gives both one name, so the normal one comes last.
build_ratel() {
    "${build_with_test_hooks[@]}"
    install "$target/release/ratel" "$target/release/ratel-test-build"
    cargo build --release --locked
}

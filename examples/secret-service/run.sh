#!/usr/bin/env bash
# run.sh DIRECTORY: plays the owner, the host and a client of the service, in a new directory.
set -euo pipefail
example=$(dirname "$(realpath "$0")")
export RATEL=${RATEL:-$example/../../scripts/ratel} RATEL_BACKEND=sim
mkdir "${1:?give a new directory to work in}"
cd "$1"
trap 'jobs -p | xargs --no-run-if-empty kill' EXIT

# Starts a server. Sets `server` to its process, and `address` to the last word of its first line.
start() {
    rm -f log
    "$@" &>log &
    server=$!
    until grep -qs 'listening on' log; do
        kill -0 "$server" || { cat log >&2 && exit 1; }
        sleep 0.05
    done
    address=$(sed -n '1s/.* //p' log)
}

stop() {
    kill "$1"
    wait "$1" || true
}

start_key_server() {
    cat >keyserver.toml <<END
version = 1
private_key = "keyserver-key.pem"
keys = { database = "database.key" }

[[release]]
keys = ["database"]
mrsigner = "$mrsigner"
product_id = 1
min_version = $1
allow_simulated = true
END
    start "$RATEL" keyserver --listen 127.0.0.1:0
    key_server=$server
    run=("$RATEL" run --backend "$RATEL_BACKEND" --key-server "$address")
}

ask() {
    /usr/bin/python3 "$example/client.py" "$address" "$mrsigner" "$@"
}

echo "# The owner makes keys, signs version 1, and starts a key server."
openssl genrsa -3 -out signer.pem 3072
"$RATEL" keyserver --new >/dev/null
"$RATEL" crypt keygen database.key
install -D "$example/service.py" code/service.py
cp "$example/ratel.toml" .
mrsigner=$("$RATEL" sign --key signer.pem -o 1.img | sed -n 's/^MRSIGNER *//p')
start_key_server 1

echo "# The host runs it. A client checks who it is, and gives it a secret."
start "${run[@]}" 1.img
ask door 4711
ask door
stop "$server"
grep -rq 4711 data || echo "the host finds no 4711"

echo "# Version 2 reads the same database, and version 1 is retired."
cp "$example/service_2.py" code
sed -i 's/^security_version = 1/security_version = 2/; s/service.py/service_2.py/' ratel.toml
"$RATEL" sign --key signer.pem -o 2.img >/dev/null
stop "$key_server"
start_key_server 2
start "${run[@]}" 2.img
ask door
ask ""
refusal=$("${run[@]}" 1.img 2>&1) || true
[[ $refusal == *"is below 2"* ]] && echo "version 1 is refused its key"

echo "# The host changes the database."
stop "$server"
head -c 1M /dev/urandom | dd of=data/ratel-000001 conv=notrunc status=none
"${run[@]}" 2.img &>log || echo "the service ends with $?: $(grep -o 'the encrypted directory.*' log)"

#!/usr/bin/env bash
# run.sh DIRECTORY: plays the customer and the provider of the service, in a new directory.
set -euo pipefail
example=$(dirname "$(realpath "$0")")
export RATEL=${RATEL:-$example/../../scripts/ratel} RATEL_BACKEND=sim
mkdir "${1:?give a new directory to work in}"
cd "$1"
trap 'jobs -pr | xargs --no-run-if-empty kill' EXIT

field() {
    sed -n "s/^$1  *//p"
}

# sign NAME PRODUCT PEER [LINE]
sign() {
    cat >"$1.toml" <<END
version = 1
program = "/usr/bin/python3"
arguments = ["-IS", "$1.py"]
trusted = ["$1.py", "/etc/ld.so.cache", "/lib64/ld-linux-x86-64.so.2", "/usr/lib/python3.11",
    "/lib/x86_64-linux-gnu/libc.so.6", "/lib/x86_64-linux-gnu/libm.so.6",
    "/lib/x86_64-linux-gnu/libz.so.1", "/lib/x86_64-linux-gnu/libexpat.so.1"]
isolate = true
policy = "audited.toml"
product_id = $2
channels = [{ path = "store.socket", mrsigner = "$mrsigner", product_id = $3 }]
${4:-}
END
    "$RATEL" sign "$1.toml" --key signer.pem -o "$1.img" >/dev/null
}

# Runs an image as the provider does, with the customer's nonce.
provide() {
    "$RATEL" run --backend "$RATEL_BACKEND" --policy policy.toml --audit "$1.log" \
        --receipts "$1.receipts" --nonce "$nonce" "$1.img"
}

echo "# The customer adds an auditor to the agreed policy, and signs both programs."
cp "$example"/{policy.toml,store.py,front.py} .
openssl genrsa -3 -out signer.pem 3072
"$RATEL" policy keygen auditor >/dev/null
printf '[audit]\nkey = "auditor.pub"\n' | cat policy.toml - >audited.toml
mrsigner=$("$RATEL" measure --key signer.pem <(echo 'program = "/bin/true"') | field MRSIGNER)
sign store 1 2 'encrypted = ["data"]'
sign front 2 1
nonce=$(openssl rand -hex 16)

echo "# The provider checks the images, and runs them."
for image in store.img front.img; do
    "$RATEL" measure "$image" | grep '^stock runtime  *yes'
    [[ $("$RATEL" measure "$image" | field policy) == $("$RATEL" policy check audited.toml | field digest) ]]
done
coproc store { provide store; }
read -r _ <&"${store[0]}"
printf '40\n2\n' | provide front
wait

echo "# The customer reads the log, and verifies the bill."
terms=(--nonce "$nonce" --policy audited.toml --policy policy.toml --allow-simulated)
"$RATEL" policy log front.log --key auditor --mrsigner "$mrsigner" --product-id 2 "${terms[@]}"
"$RATEL" verify store.receipts --mrsigner "$mrsigner" --product-id 1 "${terms[@]}"

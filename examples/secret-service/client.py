"""client.py PORT MRSIGNER NAME [VALUE]: talks to the service, once it has proved what it is."""

import os
import ssl
import subprocess
import sys
from http.client import HTTPSConnection

port, mrsigner, name, *value = sys.argv[1:]
certificate = ssl.get_server_certificate(("127.0.0.1", int(port)))
# On hardware, --pccs URL takes the place of --allow-simulated.
expected = ["--mrsigner", mrsigner, "--product-id", "1", "--allow-simulated"]
verify = [os.environ.get("RATEL", "ratel"), "verify", "/dev/stdin", *expected]
verdict = subprocess.run(verify, input=certificate, text=True, stdout=subprocess.PIPE, check=False)
if verdict.returncode != 0:
    sys.exit(verdict.stdout)

# From here on, only the holder of that certificate's key is heard.
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.load_verify_locations(cadata=certificate)
connection = HTTPSConnection("127.0.0.1", int(port), context=context)
connection.request("PUT" if value else "GET", f"/{name}", "".join(value))
print(connection.getresponse().read().decode())

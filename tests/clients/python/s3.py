"""The C++ SDK in pyarrow, or Rust's object_store in obstore, with its default chain.

Neither shows its credentials, so each calls an S3 that only reads the signature.
Prints a dash and each new key, and ends after the second.
"""

import contextlib
import importlib
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

seen: set[str] = set()


class Bucket(BaseHTTPRequestHandler):
    def do_HEAD(self) -> None:
        signed = re.search(r"Credential=(\w+)", self.headers.get("Authorization", ""))
        if signed and signed[1] not in seen:
            seen.add(signed[1])
            print("-", signed[1])
        self.send_response(404)
        self.send_header("Content-Length", "0")
        self.end_headers()


server = HTTPServer(("127.0.0.1", 0), Bucket)
threading.Thread(target=server.serve_forever, daemon=True).start()
endpoint = f"http://127.0.0.1:{server.server_port}"
if sys.argv[1] == "cpp":
    files = importlib.import_module("pyarrow.fs")
    ask = files.S3FileSystem(endpoint_override=endpoint).open_input_file
else:
    stores = importlib.import_module("obstore.store")
    options = {"allow_http": True}
    ask = stores.S3Store("bucket", endpoint=endpoint, client_options=options).head
for _ in range(720):
    with contextlib.suppress(FileNotFoundError):
        ask("bucket/key")
    if len(seen) == 2:
        break
    time.sleep(1)

"""AWS's C runtime with its default chain. Prints each new key, and ends after the second."""

import time

from awscrt.auth import AwsCredentialsProvider

seen: set[str] = set()
for _ in range(60):
    # A new chain each time, since one keeps its credentials for 15 minutes.
    credentials = AwsCredentialsProvider.new_default_chain().get_credentials().result()
    key = str(credentials.access_key_id)
    if key not in seen:
        seen.add(key)
        print("none", key)
    if len(seen) == 2:
        break
    time.sleep(1)

"""boto3 with its default chain. Prints the region and each new key, and ends after the second."""

import time

import boto3
import botocore.session
from botocore.utils import IMDSRegionProvider

core = botocore.session.get_session()
region = IMDSRegionProvider(core).provide()
credentials = boto3.Session(botocore_session=core).get_credentials()
assert credentials is not None
seen: set[str] = set()
for _ in range(720):
    key = str(credentials.get_frozen_credentials().access_key)
    if key not in seen:
        seen.add(key)
        print(region, key)
    if len(seen) == 2:
        break
    time.sleep(1)

// The SDK for JavaScript v2 with its default chain. Prints a dash and each new key, and ends after the second.
import { setTimeout } from "node:timers/promises";
import AWS from "aws-sdk";

// The test's sessions are 20 s long. The SDK takes one that ends within its window, of 15 s, for an outage.
Object.assign(AWS.Credentials.prototype, { expiryWindow: 3 });
const credentials = await new AWS.CredentialProviderChain().resolvePromise();
const seen = new Set();
for (let second = 0; second < 720 && seen.size < 2; second++) {
  await credentials.getPromise();
  if (!seen.has(credentials.accessKeyId)) {
    seen.add(credentials.accessKeyId);
    console.log("-", credentials.accessKeyId);
  }
  await setTimeout(1000);
}

// The SDK for JavaScript v3 with its default chain. Prints the region and each new key, and ends after the second.
import { setTimeout } from "node:timers/promises";
import { defaultProvider } from "@aws-sdk/credential-provider-node";
import { MetadataService } from "@aws-sdk/ec2-metadata-service";

const region = await new MetadataService().request("/latest/meta-data/placement/region", {});
const provide = defaultProvider();
const seen = new Set();
for (let second = 0; second < 720 && seen.size < 2; second++) {
  const { accessKeyId } = await provide();
  if (!seen.has(accessKeyId)) {
    seen.add(accessKeyId);
    console.log(region, accessKeyId);
  }
  await setTimeout(1000);
}

# frozen_string_literal: true

# The Ruby SDK with its default chain. Prints the region and each new key, and ends after the second.

require 'aws-sdk-core'

region = Aws::EC2Metadata.new.get('/latest/meta-data/placement/region')
provider = Aws::CredentialProviderChain.new.resolve
seen = []
720.times do
  key = provider.credentials.access_key_id
  puts "#{region} #{key}" unless seen.include?(key)
  seen |= [key]
  break if seen.size == 2

  sleep 1
end

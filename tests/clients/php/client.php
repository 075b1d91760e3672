<?php

// AsyncAws with its default chain. Prints a dash and each new key, and ends after the second.

declare(strict_types=1);

use AsyncAws\Core\Configuration;
use AsyncAws\Core\Credentials\CacheProvider;
use AsyncAws\Core\Credentials\ChainProvider;

require 'AsyncAws/Core/autoload.php';

$provider = new CacheProvider(ChainProvider::createDefaultChain());
$seen = [];
for ($second = 0; $second < 720 && count($seen) < 2; $second++) {
    $key = $provider->getCredentials(Configuration::create([]))->getAccessKeyId();
    if (!isset($seen[$key])) {
        $seen[$key] = true;
        echo "- $key\n";
    }
    sleep(1);
}

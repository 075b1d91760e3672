#![no_main]

libfuzzer_sys::fuzz_target!(|input: &str| interceptor::fuzz::path(input));

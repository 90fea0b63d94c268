//! Whatever parses has one spelling, which parses to the same value.

#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use bulkhead_grants::{BaseUrl, Host, HostPattern, Origin};

libfuzzer_sys::fuzz_target!(|text: &str| {
    round_trip::<Host>(text);
    round_trip::<HostPattern>(text);
    round_trip::<Origin>(text);
    round_trip::<BaseUrl>(text);
});

fn round_trip<T: FromStr + Display + Debug + PartialEq>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(value.to_string().parse::<T>().ok(), Some(value));
    }
}

//! Cutting a list into replies.

use std::fmt::Display;
use std::str::FromStr;

use crate::error::{Error, Result};

const DEFAULT_ITEMS: u32 = 100;
const MAX_ITEMS: u32 = 1000;
/// Well under the 4 MiB that gRPC clients accept by default.
const MAX_BYTES: usize = 2 << 20;

/// Which page a caller wants. `K` is the place of an item in its list.
pub struct Page<K> {
    size: u32,
    pub after: Option<K>,
}

impl<K: FromStr + Display> Page<K> {
    pub fn parse(size: u32, token: &str) -> Result<Self> {
        let after = (!token.is_empty()).then(|| token.parse()).transpose();
        Ok(Self {
            size: if size == 0 {
                DEFAULT_ITEMS
            } else {
                size.min(MAX_ITEMS)
            },
            after: after.map_err(|_| bad_token())?,
        })
    }

    /// How many items to read: one more than fits, to learn whether there is a next page.
    pub fn limit(&self) -> u32 {
        self.size + 1
    }

    /// The items that fit, and the next page's token.
    pub fn fill<T: prost::Message>(&self, items: impl Iterator<Item = (K, T)>) -> (Vec<T>, String) {
        let (mut page, mut bytes, mut token) = (Vec::new(), 0, String::new());
        for (place, item) in items {
            bytes += item.encoded_len();
            if page.len() == self.size as usize || (bytes > MAX_BYTES && !page.is_empty()) {
                return (page, token);
            }
            token = place.to_string();
            page.push(item);
        }
        (page, String::new())
    }
}

pub fn bad_token() -> Error {
    Error::invalid("that page token is not from this list; start again without one")
}

//! Overwrites secrets in replies with stars. Lengths never change.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, HeaderValue};
use memchr::memmem;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use zeroize::Zeroizing;

use crate::headers;

const URL_ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');

/// The ways in which a server is likely to write one secret back.
pub struct Spellings(Vec<Zeroizing<Vec<u8>>>);

impl Spellings {
    /// `secret` is printable ASCII, and not empty.
    pub fn of(secret: &str, basic_user: Option<&str>) -> Self {
        let json = Zeroizing::new(secret.replace('\\', r"\\").replace('"', r#"\""#));
        let mut all = vec![
            secret.to_owned(),
            percent_encode(secret.as_bytes(), URL_ESCAPED).collect(),
            json.replace('/', r"\/"),
            json.to_string(),
        ];
        if let Some(user) = basic_user {
            let token = headers::basic_token(user.as_bytes(), secret.as_bytes());
            all.push(token.trim_end_matches('=').to_owned());
        }
        let mut all: Vec<_> = all
            .into_iter()
            .map(|text| Zeroizing::new(text.into_bytes()))
            .collect();
        all.sort_by(|a, b| a[..].cmp(&b[..]));
        all.dedup();
        Self(all)
    }
}

/// Masks one stream, however it is split.
#[derive(Default)]
pub struct Masker {
    secrets: Vec<Arc<Spellings>>,
    held: Bytes,
}

impl Masker {
    pub fn add(&mut self, secret: Arc<Spellings>) {
        self.secrets.push(secret);
    }

    pub fn is_empty(&self) -> bool {
        self.secrets.is_empty()
    }

    /// What can be passed on now.
    ///
    /// It holds back any printable tail that is short enough to begin a secret. Holding only tails
    /// that do begin one would let a sandbox guess it a byte at a time, by watching the delay. A
    /// line's end is never held, so neither is an event.
    pub fn feed(&mut self, chunk: Bytes) -> Bytes {
        let Some(longest) = self.spellings().map(<[u8]>::len).max() else {
            return chunk;
        };
        let joined = match std::mem::take(&mut self.held) {
            held if held.is_empty() => chunk,
            held => [held, chunk].concat().into(),
        };
        let mut masked = self.mask(joined);
        let tail = masked.iter().rev().take(longest - 1);
        let tail = tail
            .take_while(|byte| (b' '..=b'~').contains(*byte))
            .count();
        self.held = masked.split_off(masked.len() - tail);
        masked
    }

    /// What was held back, once the stream has properly ended.
    pub fn finish(&mut self) -> Bytes {
        std::mem::take(&mut self.held)
    }

    /// Masks a whole message.
    pub fn mask(&self, text: Bytes) -> Bytes {
        let mut masked: Option<BytesMut> = None;
        for spelling in self.spellings() {
            for start in memmem::find_iter(&text, spelling) {
                let masked = masked.get_or_insert_with(|| text[..].into());
                masked[start..start + spelling.len()].fill(b'*');
            }
        }
        masked.map_or(text, BytesMut::freeze)
    }

    /// Masks values, and drops any header with a secret in its name.
    pub fn mask_headers(&self, headers: &mut HeaderMap) {
        let holds_secret = |name: &[u8]| {
            self.spellings().any(|spelling| {
                (name.windows(spelling.len())).any(|part| part.eq_ignore_ascii_case(spelling))
            })
        };
        let named = headers.keys().filter(|name| holds_secret(name.as_ref()));
        for name in named.cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
        for value in headers
            .values_mut()
            .filter(|value| holds_secret(value.as_bytes()))
        {
            let masked = self.mask(Bytes::copy_from_slice(value.as_bytes()));
            *value =
                HeaderValue::from_maybe_shared(masked).unwrap_or(HeaderValue::from_static("*"));
        }
    }

    fn spellings(&self) -> impl Iterator<Item = &[u8]> {
        (self.secrets.iter()).flat_map(|secret| secret.0.iter().map(|spelling| &spelling[..]))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn masker(secret: &str) -> Masker {
        let mut masker = Masker::default();
        masker.add(Arc::new(Spellings::of(secret, Some("git"))));
        masker
    }

    fn in_pieces(secret: &str, text: &[u8], sizes: &[usize]) -> Vec<u8> {
        let (mut masker, mut rest) = (masker(secret), Bytes::copy_from_slice(text));
        let mut out = Vec::new();
        for &size in sizes.iter().cycle().take(text.len()) {
            out.extend(masker.feed(rest.split_to(size.min(rest.len()))));
        }
        out.extend(masker.finish());
        out
    }

    #[test]
    fn escaped_and_basic_spellings_are_masked() {
        let text = r#"a/b+"c a%2Fb%2B%22c a\/b+\"c Z2l0OmEvYisiYw=="#;
        let masked = masker("a/b+\"c").mask(text.into());
        assert_eq!(masked, "****** ************ ******** **************==");
    }

    #[test]
    fn what_is_held_back_does_not_depend_on_the_secret() {
        let released = |text: &'static str| masker("sk-canary").feed(text.into()).len();
        assert_eq!(released("\nsk-can"), released("\nxx-xxx"));
        assert_eq!(released("data: sk-can\n\n"), 14);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 1000,
            rng_seed: RngSeed::Fixed(9),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_split_masks_the_secret_and_nothing_else(
            secret in prop::collection::vec(prop::sample::select(&b"abc/ "[..]), 0..20),
            between in prop::collection::vec(
                prop::collection::vec(prop::sample::select(&b"abc/ \n\xff"[..]), 0..40),
                1..6,
            ),
            sizes in prop::collection::vec(1..30usize, 1..8),
        ) {
            let secret = format!("k{}z", String::from_utf8(secret).unwrap());
            let text = between.join(secret.as_bytes());
            let expected = between.join("*".repeat(secret.len()).as_bytes());
            prop_assert_eq!(in_pieces(&secret, &text, &sizes), expected);
        }

        #[test]
        fn a_secret_that_overlaps_itself_never_survives(
            secret in prop::collection::vec(b'a'..=b'b', 1..6),
            text in prop::collection::vec(b'a'..=b'b', 0..80),
            sizes in prop::collection::vec(1..10usize, 1..8),
        ) {
            let out = in_pieces(str::from_utf8(&secret).unwrap(), &text, &sizes);
            prop_assert_eq!(out.len(), text.len());
            prop_assert_eq!(memmem::find(&out, &secret), None);
        }
    }
}

//! Input: optionally the end of a path and a line feed, then a body.
//! Messages stay text, and a widened grant fits.

#![no_main]

use bulkhead_grants::{Api, ModelRule, text};
use bulkhead_model::Call;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut parts = input.rsplitn(2, |&byte| byte == b'\n');
    let body = parts.next().unwrap_or_default();
    let suffix = String::from_utf8_lossy(parts.next().unwrap_or_default());
    for (api, path) in [
        (Api::Anthropic, "/v1/messages"),
        (Api::OpenAi, "/v1/chat/completions"),
        (Api::OpenAi, "/v1/responses"),
    ] {
        let rule = ModelRule::new(api, "https://model.test".parse().unwrap());
        let target = format!("{path}{suffix}");
        let call = match Call::inspect(api, "POST", &target, body) {
            Ok(call) => call,
            Err(malformed) => {
                assert_is_text(&malformed.to_string());
                continue;
            }
        };
        assert_eq!(call.upstream_path(&rule.base_url), target);
        if let Err(refusal) = call.fits(&rule) {
            assert_is_text(&refusal.message);
        }
        if let Some(wider) = call.widen(&rule) {
            assert_eq!(call.fits(&wider), Ok(()));
            assert!(
                wider
                    .allow
                    .iter()
                    .all(|entry| !entry.to_string().contains('*'))
            );
        }
    }
});

fn assert_is_text(message: &str) {
    assert!(message.len() < 8192 && !message.chars().any(text::is_hidden));
}

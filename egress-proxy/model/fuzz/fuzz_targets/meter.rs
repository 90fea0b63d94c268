//! Any split of any reply costs the same.

#![no_main]

use bulkhead_grants::Api;
use bulkhead_model::{Call, Meter};

libfuzzer_sys::fuzz_target!(|reply: &[u8]| {
    let call = Call::inspect(Api::Anthropic, "POST", "/v1/messages", b"{}").unwrap();
    for content_type in ["application/json", "text/event-stream"] {
        let [whole, bytes, pieces] = [usize::MAX, 1, 7].map(|size| {
            let mut meter = Meter::new(&call, Some(content_type));
            reply.chunks(size).for_each(|piece| meter.feed(piece));
            meter.finish()
        });
        assert_eq!((whole, whole), (bytes, pieces));
    }
});

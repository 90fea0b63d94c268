//! A change keeps the bytes that were signed, and holds only valid rules.

#![no_main]

use bulkhead_grants::Change;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(change) = Change::parse(bytes.to_vec()) {
        assert_eq!(change.bytes(), bytes);
        assert!(
            change
                .grants()
                .all(|(_, grant)| grant.rule.validate().is_ok())
        );
    }
});

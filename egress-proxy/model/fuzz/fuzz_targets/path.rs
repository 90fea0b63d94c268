//! Input: a path, then optionally a space and a pattern. A path is kept as it came, and never climbs.

#![no_main]

use bulkhead_grants::{PathPattern, RequestPath};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (raw, pattern) = text.split_once(' ').unwrap_or((text, "/**"));
    let Ok(path) = raw.parse::<RequestPath>() else {
        return;
    };
    assert_eq!(path.as_str(), raw);
    assert!(!raw.split('/').any(|segment| segment == ".."));
    assert!(PathPattern::all().matches(&path));
    assert!(PathPattern::exact(&path).is_none_or(|exact| exact.matches(&path)));
    if let Ok(pattern) = pattern.parse::<PathPattern>() {
        let again: PathPattern = pattern.to_string().parse().unwrap();
        assert_eq!(again.matches(&path), pattern.matches(&path));
    }
});

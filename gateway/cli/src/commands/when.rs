//! Times, as people type and read them.

use bulkhead_policy::units::parse_duration;
use bulkhead_proto::time::from_proto;
use jiff::Timestamp;

/// An RFC 3339 time, the start of a UTC day, or so long ago.
pub fn parse(text: &str) -> Result<Timestamp, &'static str> {
    let absolute = text.parse().or_else(|_| format!("{text}T00:00Z").parse());
    let ago = || {
        Timestamp::now()
            .checked_sub(parse_duration(text).ok()?)
            .ok()
    };
    let time = absolute.ok().or_else(ago);
    time.ok_or("give a duration such as 2h, a date such as 2026-01-31, or an RFC 3339 time")
}

/// To the second, in UTC.
pub fn exact(time: Option<prost_types::Timestamp>) -> String {
    let time = time.and_then(from_proto);
    time.map(|time| format!("{time:.0}")).unwrap_or_default()
}

/// `5m ago`, or `in 2h`.
pub fn roughly(time: Option<prost_types::Timestamp>) -> String {
    let Some(time) = time.and_then(from_proto) else {
        return String::new();
    };
    let ahead = time.duration_since(Timestamp::now()).as_secs();
    let span = match ahead.unsigned_abs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7_200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3_600),
        seconds => format!("{}d", seconds / 86_400),
    };
    if ahead > 0 {
        format!("in {span}")
    } else {
        format!("{span} ago")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_a_moment_a_day_or_a_distance() {
        assert_eq!(parse("2026-01-31"), parse("2026-01-31T01:00:00+01:00"));
        assert!(parse("2h").unwrap() < parse("1h").unwrap());
        assert!(parse("yesterday").is_err());
    }
}

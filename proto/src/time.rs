//! Conversions between protobuf's time types and ours.

use std::time::Duration;

use jiff::Timestamp;

pub fn to_proto(time: Timestamp) -> prost_types::Timestamp {
    let (seconds, nanos) = (time.as_second(), time.subsec_nanosecond());
    prost_types::Timestamp { seconds, nanos }.normalized()
}

/// `None` if the time is out of range.
pub fn from_proto(time: prost_types::Timestamp) -> Option<Timestamp> {
    Timestamp::new(time.seconds, time.nanos).ok()
}

/// Whole seconds, saturating.
pub fn duration_to_proto(duration: Duration) -> prost_types::Duration {
    prost_types::Duration {
        seconds: i64::try_from(duration.as_secs()).unwrap_or(i64::MAX),
        nanos: 0,
    }
}

//! Sizes, durations and counts. What is formatted here parses back to the very same value.

use std::time::Duration;

use bulkhead_grants::Invalid;
use bulkhead_grants::text::excerpt;

const SIZE_UNITS: [(&str, u32); 4] = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)];
const TIME_UNITS: [(&str, u64); 4] = [("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)];

/// Reads `90s`, `1h 30m` or `2 days`, in any letter case. It is at least one second.
pub fn parse_duration(text: &str) -> Result<Duration, Invalid> {
    let duration = humantime::parse_duration(&text.trim().to_ascii_lowercase());
    let quoted = excerpt(text, 40);
    match duration {
        Ok(duration) if duration.as_secs() > 0 => Ok(Duration::from_secs(duration.as_secs())),
        Ok(_) => Err(invalid!("\"{quoted}\" is too short; use 1s or more")),
        Err(_) if decimal(text.trim()).is_some() => Err(invalid!(
            "{quoted} has no unit; write \"{quoted}s\", \"{quoted}m\" or \"{quoted}h\""
        )),
        Err(_) => Err(invalid!(
            "\"{quoted}\" is not a duration; write one such as \"90s\", \"30m\", \"8h\" or \"7d\""
        )),
    }
}

/// Reads a size in bytes. As in Docker, `4g`, `4G`, `4GB` and `4GiB` are all powers of 1024.
pub fn parse_size(text: &str) -> Result<u64, Invalid> {
    let quoted = excerpt(text, 40);
    let refuse =
        || invalid!("\"{quoted}\" is not a size; write one such as \"512MiB\" or \"4GiB\"");
    let text = text.trim().to_ascii_lowercase();
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let amount = decimal(number.trim_end()).ok_or_else(refuse)?;
    let shift = match &text[number.len()..] {
        "" => {
            return Err(invalid!(
                "{quoted} has no unit; write \"{quoted}MiB\" or \"{quoted}GiB\""
            ));
        }
        "b" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return Err(refuse()),
    };
    amount.times(1 << shift).ok_or_else(refuse)
}

/// Whole seconds, as `8h` or `1d 2h 30m`.
pub fn format_duration(duration: Duration) -> String {
    let mut left = duration.as_secs();
    let mut parts = Vec::new();
    for (unit, seconds) in TIME_UNITS {
        if left >= seconds {
            parts.push(format!("{}{unit}", left / seconds));
            left %= seconds;
        }
    }
    if parts.is_empty() {
        return "0s".to_owned();
    }
    parts.join(" ")
}

/// In the largest unit that is exact, as `4GiB` or `1536MiB`.
pub fn format_size(bytes: u64) -> String {
    let is_exact = |(_, shift): &(&str, u32)| bytes != 0 && bytes.trailing_zeros() >= *shift;
    let (unit, shift) = SIZE_UNITS.into_iter().find(is_exact).unwrap_or(("B", 0));
    format!("{}{unit}", bytes >> shift)
}

/// A whole number from 1. Zero is refused, as other tools take it to mean no limit.
pub(crate) fn parse_count<T: TryFrom<u64>>(text: &str) -> Result<T, Invalid> {
    let quoted = excerpt(text, 40);
    let count = text.replace('_', "").parse::<u64>().ok();
    let count = count.filter(|&count| count > 0).ok_or_else(|| {
        invalid!("\"{quoted}\" is not a whole number from 1; write one such as 20 or 5_000_000")
    })?;
    T::try_from(count).map_err(|_| invalid!("{quoted} is too large; use a smaller number"))
}

pub(crate) fn parse_millicpus(text: &str) -> Result<u32, Invalid> {
    let millicpus = decimal(text).and_then(|cpus| cpus.times(1000)?.try_into().ok());
    millicpus.ok_or_else(|| {
        let quoted = excerpt(text, 40);
        invalid!("\"{quoted}\" is not a number of CPUs; write one such as 2 or 0.5")
    })
}

/// With a comma between thousands.
pub(crate) fn format_count(count: u64) -> String {
    match count {
        0..1000 => count.to_string(),
        _ => format!("{},{:03}", format_count(count / 1000), count % 1000),
    }
}

/// An exact fraction, since a float would round a large size.
struct Decimal {
    digits: u128,
    scale: u128,
}

impl Decimal {
    fn times(&self, factor: u128) -> Option<u64> {
        let product = self.digits.checked_mul(factor)? / self.scale;
        product.try_into().ok()
    }
}

fn decimal(text: &str) -> Option<Decimal> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    Some(Decimal {
        digits: [whole, fraction].concat().parse().ok()?,
        scale: 10_u128.checked_pow(fraction.len().try_into().ok()?)?,
    })
}

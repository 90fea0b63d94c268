//! From the bytes that an editor saved to TOML text, and what to say when it is not TOML.

use bulkhead_grants::Invalid;
use bulkhead_grants::text::is_hidden;

use crate::Policy;

/// Takes UTF-8 or UTF-16, with or without a byte-order mark, and any line ending.
pub(crate) fn decode(file: &[u8]) -> Result<String, Invalid> {
    if file.len() > Policy::MAX_BYTES {
        return Err(invalid!(
            "a policy file is at most {} KiB; check that this is the right file",
            Policy::MAX_BYTES / 1024
        ));
    }
    let text = match file {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(file, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(file, u16::from_be_bytes)?,
        _ => String::from_utf8(file.to_vec()).map_err(|error| {
            let line = line_at(file, error.utf8_error().valid_up_to());
            invalid!("line {line}: this is not UTF-8 text; save the file as UTF-8")
        })?,
    };
    Ok(unix_lines(text.trim_start_matches('\u{feff}')))
}

pub(crate) fn unix_lines(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

fn utf16(file: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Invalid> {
    let (pairs, rest) = file.as_chunks();
    let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>();
    text.ok()
        .filter(|_| rest.is_empty())
        .ok_or_else(|| invalid!("this is damaged UTF-16 text; save the file as UTF-8"))
}

pub(crate) fn line_at(text: &[u8], offset: usize) -> usize {
    let before = text.iter().take(offset);
    1 + before.filter(|&&byte| byte == b'\n').count()
}

/// The number of the line at fault, and why. The line is never quoted, as it may hold a secret.
pub(crate) fn explain(text: &str, error: &toml::de::Error) -> (usize, String) {
    let offset = error.span().map_or(0, |span| span.start);
    let number = line_at(text.as_bytes(), offset);
    let line = text
        .lines()
        .nth(number - 1)
        .unwrap_or_default()
        .trim_ascii();
    let cause = error.message();
    let is_duplicate = cause.contains("duplicate");

    let why = if is_duplicate && line.starts_with('[') {
        "this table appears twice; write [limits] once, and [[egress]], [[model]] and [[tunnel]] \
         with double brackets"
            .to_owned()
    } else if is_duplicate {
        "this key appears twice; keep one, and start each grant with its own [[table]] line"
            .to_owned()
    } else if line.starts_with("```") {
        "this is a Markdown fence; delete the ``` lines".to_owned()
    } else if cause.contains("escape") {
        format!("{cause}; write a backslash as \\\\, or put the text in 'single quotes'")
    } else if line.contains(['“', '”', '„', '‘', '’', '«', '»']) {
        "curly quotes cannot enclose text; type straight ones, as in key = \"value\"".to_owned()
    } else if let Some(hidden) = line.chars().find(|&c| c != '\t' && is_hidden(c)) {
        let code = u32::from(hidden);
        format!("there is an invisible character here, U+{code:04X}; type the line again")
    } else {
        format!(
            "this is not TOML ({cause}); write key = \"text\", key = 1000 or key = [\"a\", \"b\"]"
        )
    };
    (number, why)
}

//! Keeps untrusted text as text: nothing in it can move a cursor, reorder a line or hide.

use std::borrow::Cow;
use std::fmt::Write;

use unicode_general_category::{GeneralCategory, get_general_category};

/// One line, with every control, bidirectional and invisible character shown as an escape.
pub fn escape(text: &str) -> Cow<'_, str> {
    escape_where(text, is_hidden)
}

/// As [`escape`], but line feeds and tabs stay, for prose such as an agent's reply.
pub fn escape_prose(text: &str) -> Cow<'_, str> {
    escape_where(text, |c| is_hidden(c) && !matches!(c, '\n' | '\t'))
}

/// As [`escape`], cut to `max_chars` characters of the input.
pub fn excerpt(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", escape(&text[..end])),
        None => escape(text).into_owned(),
    }
}

/// Whether a character acts on its surroundings, or takes no visible shape.
pub fn is_hidden(c: char) -> bool {
    use GeneralCategory::*;
    match get_general_category(c) {
        Control | Format | LineSeparator | ParagraphSeparator | PrivateUse | Unassigned => true,
        SpaceSeparator => c != ' ',
        // Letters, marks and symbols that Unicode draws as nothing.
        _ => matches!(c,
            '\u{34f}' | '\u{115f}' | '\u{1160}' | '\u{17b4}' | '\u{17b5}' | '\u{180b}'..='\u{180f}'
            | '\u{2800}' | '\u{3164}' | '\u{fe00}'..='\u{fe0f}' | '\u{ffa0}'
            | '\u{e0100}'..='\u{e01ef}'),
    }
}

fn escape_where(text: &str, needs_escape: impl Fn(char) -> bool) -> Cow<'_, str> {
    if !text.chars().any(&needs_escape) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len() + 16);
    for c in text.chars() {
        if needs_escape(c) {
            let _ = write!(escaped, "{}", c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    Cow::Owned(escaped)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_bidi_and_invisible_characters_become_escapes() {
        assert_eq!(escape("a\x1b[2K\r\nb"), r"a\u{1b}[2K\r\nb");
        assert_eq!(escape("\u{202e}\u{200b}\u{9b}"), r"\u{202e}\u{200b}\u{9b}");
        assert_eq!(
            escape("\u{e0041}\u{3164}\u{a0}"),
            r"\u{e0041}\u{3164}\u{a0}"
        );
    }

    #[test]
    fn ordinary_text_is_untouched() {
        assert_eq!(
            escape("naïve 日本語 \"quoted\" 🙂"),
            "naïve 日本語 \"quoted\" 🙂"
        );
        assert_eq!(escape_prose("a\n\tb\r"), "a\n\tb\\r");
        assert_eq!(excerpt("日本語", 2), "日本…");
    }
}

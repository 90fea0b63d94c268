//! Finds the data of server-sent events, holding none of it.

const DATA: &[u8] = b"data:";

pub enum Piece<'a> {
    /// Some of the current event's data.
    Data(&'a [u8]),
    End,
}

#[derive(Default)]
pub struct Events {
    line: Line,
    /// A line ends in CR, LF or both.
    after_carriage_return: bool,
}

#[derive(Clone, Copy, Default)]
enum Line {
    #[default]
    Empty,
    /// So many bytes of `data:` have come.
    Prefix(usize),
    Data,
    Other,
}

impl Events {
    /// Takes bytes from the front of `input` until it has a piece, or there are no more.
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Option<Piece<'a>> {
        loop {
            let (&byte, rest) = input.split_first()?;
            let ends_crlf = self.after_carriage_return && byte == b'\n';
            self.after_carriage_return = byte == b'\r';
            match (self.line, byte) {
                _ if ends_crlf => {}
                (Line::Empty, b'\r' | b'\n') => {
                    *input = rest;
                    return Some(Piece::End);
                }
                (_, b'\r' | b'\n') => self.line = Line::Empty,
                (Line::Empty, _) => self.line = Line::after(0, byte),
                (Line::Prefix(matched), _) => self.line = Line::after(matched, byte),
                (Line::Other, _) => {}
                (Line::Data, _) => {
                    let end = memchr::memchr2(b'\r', b'\n', input).unwrap_or(input.len());
                    return input.split_off(..end).map(Piece::Data);
                }
            }
            *input = rest;
        }
    }
}

impl Line {
    fn after(matched: usize, byte: u8) -> Self {
        match DATA[matched..] {
            [last] if last == byte => Self::Data,
            [next, ..] if next == byte => Self::Prefix(matched + 1),
            _ => Self::Other,
        }
    }
}

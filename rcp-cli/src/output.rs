//! Results on standard output and notes on standard error. Neither panics when it is closed.

use std::fmt::{self, Display};
use std::io::{self, Write};

use anyhow::Context;
use serde::Serialize;

/// Prints a line of results.
pub fn line(text: impl Display) -> anyhow::Result<()> {
    writeln!(io::stdout(), "{text}").context("cannot write to standard output")
}

/// Prints the one object of `--json`: the fields of `report`, and `ok`.
pub fn json(ok: bool, report: &impl Serialize) -> anyhow::Result<()> {
    #[derive(Serialize)]
    struct Object<T> {
        ok: bool,
        #[serde(flatten)]
        report: T,
    }
    // Of these, `serde_json` escapes only those below the space. All stand inside strings.
    let text = serde_json::to_string(&Object { ok, report })?;
    line(escape_steering(&text, |character| format!("\\u{:04x}", u32::from(character))))
}

/// Prints a line of progress or an error.
pub fn note(text: impl Display) {
    // One write, so that processes which share a terminal do not mix their lines.
    // There is nowhere left to report a failure.
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// A [`note`] that may hold names from files or peers.
pub fn note_escaped(text: impl Display) {
    note(printable(&text.to_string()));
}

/// Names the first of `count` things, and counts the others.
pub fn and_more(first: impl Display, count: usize) -> String {
    if count > 1 { format!("{first} and {} more", count - 1) } else { first.to_string() }
}

/// Escapes what would steer a terminal, break the line or reverse the direction of writing.
pub fn printable(text: &str) -> String {
    escape_steering(text, |character| character.escape_default().collect())
}

fn escape_steering(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if steers(character) {
            shown += &escape(character);
        } else {
            shown.push(character);
        }
    }
    shown
}

fn steers(character: char) -> bool {
    let breaks_line = matches!(character, '\u{2028}' | '\u{2029}');
    let sets_direction = matches!(
        character,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    character.is_control() || breaks_line || sets_direction
}

/// Text in columns: the first aligned to the left, the others to the right.
#[derive(Debug)]
pub struct Table {
    rows: Vec<Vec<String>>,
}

impl Table {
    /// A table with these headings.
    pub fn new(headings: impl IntoIterator<Item = impl Display>) -> Self {
        let mut table = Self { rows: Vec::new() };
        table.row(headings);
        table
    }

    /// Adds a row. Its cells are made [`printable`].
    pub fn row(&mut self, cells: impl IntoIterator<Item = impl Display>) {
        self.rows.push(cells.into_iter().map(|cell| printable(&cell.to_string())).collect());
    }

    fn width(&self, column: usize) -> usize {
        let cells = self.rows.iter().filter_map(|row| row.get(column));
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = self.rows.iter().map(Vec::len).max().unwrap_or(0);
        let widths: Vec<_> = (0..columns).map(|column| self.width(column)).collect();
        let lines = self.rows.iter().map(|row| {
            let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
                if column == 0 { format!("{cell:<width$}") } else { format!("  {cell:>width$}") }
            });
            cells.collect::<String>().trim_end().to_owned()
        });
        f.write_str(&lines.collect::<Vec<_>>().join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_text_cannot_steer_the_terminal() {
        assert_eq!(printable("a\x1b[2J\r\nb\u{202e}\u{9b}"), r"a\u{1b}[2J\r\nb\u{202e}\u{9b}");
        assert_eq!(printable("nœud 'sept' \"7\""), "nœud 'sept' \"7\"");
    }

    #[test]
    fn columns_line_up() {
        let mut table = Table::new(["name", "µs"]);
        table.row(["a\n", "12.5"]);
        table.row(["longest"]);
        assert_eq!(table.to_string(), "name       µs\na\\n      12.5\nlongest");
    }
}

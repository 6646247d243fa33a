//! Formats numbers and sanitizes user-supplied text for HTML and CSV.

use std::borrow::Cow;

use unicode_width::UnicodeWidthChar;

/// Escapes `text` against CSV formula injection: prefixes an apostrophe if it starts like a
/// formula.
pub fn escape_spreadsheet_formula(text: &str) -> Cow<'_, str> {
    const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    let start = text.trim_start_matches(|c: char| c.is_whitespace() || c.is_control());
    if start.starts_with(FORMULA_STARTS) { format!("'{text}").into() } else { text.into() }
}

/// [`escape_spreadsheet_formula`] with each control character escaped, so that printing the file
/// cannot send escape sequences to a terminal.
pub fn escape_csv_field(text: &str) -> String {
    let mut field = String::with_capacity(text.len());
    for character in escape_spreadsheet_formula(text).chars() {
        if character.is_control() {
            field.extend(character.escape_debug());
        } else {
            field.push(character);
        }
    }
    field
}

/// Replaces the characters that XML forbids even when they are escaped.
pub(crate) fn sanitize_xml_text(text: &str) -> String {
    let is_forbidden = |c| matches!(c, '\0'..='\x1f' | '\u{fffe}' | '\u{ffff}');
    text.replace(|c| is_forbidden(c) && !matches!(c, '\t' | '\n' | '\r'), "\u{fffd}")
}

/// Truncates `text` to a display width of `max_columns` and appends an ellipsis if it was wider.
pub(crate) fn truncate_to_width(text: &str, max_columns: usize) -> String {
    let mut width = 0;
    let overflow = text.char_indices().find(|(_, c)| {
        width += c.width().unwrap_or(1);
        width > max_columns
    });
    overflow.map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}

pub(crate) fn format_percent(fraction: f64) -> String {
    if fraction.is_finite() { format!("{:.2}%", 100.0 * fraction) } else { fraction.to_string() }
}

pub(crate) fn format_loss(value: f64) -> String {
    let use_fixed_point = value == 0.0 || (1e-4..1e4).contains(&value.abs());
    if use_fixed_point { format!("{value:.4}") } else { format!("{value:.2e}") }
}

/// Formats `value` with at most four significant digits, in scientific notation where that is
/// shorter.
pub(crate) fn format_compact(value: f64) -> String {
    let rounded: f64 = format!("{value:.3e}").parse().unwrap_or(value);
    let use_fixed_point = rounded == 0.0 || (1e-4..1e5).contains(&rounded.abs());
    if use_fixed_point { (rounded + 0.0).to_string() } else { format!("{rounded:e}") }
}

/// Formats `count` with commas as thousands separators.
pub(crate) fn format_thousands(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", format_thousands(count / 1000), count % 1000),
    }
}

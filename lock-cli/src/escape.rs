//! Escapes untrusted text, such as keys and host names, to prevent terminal escape injection.

/// Escapes control, bidirectional and other non-printable characters in Rust literal syntax.
pub(crate) fn escape_control_characters(text: &str) -> String {
    const UNESCAPED: [char; 3] = ['\\', '\'', '"'];
    let mut output = String::with_capacity(text.len());
    for chunk in text.split_inclusive(UNESCAPED) {
        let (escaped, unescaped) = chunk.split_at(chunk.trim_end_matches(UNESCAPED).len());
        output.extend(escaped.escape_debug());
        output.push_str(unescaped);
    }
    output
}

/// Like [`escape_control_characters`], but also escapes backslashes, so that distinct names have
/// distinct output.
pub(crate) fn escape_name(text: &str) -> String {
    escape_control_characters(&text.replace('\\', r"\\"))
}

/// Redacts URLs from a clap error, which quotes the invalid argument and could leak a password.
pub(crate) fn sanitize_usage_error(message: &str) -> String {
    let sanitize_line = |line: &str| match line.split_once("://") {
        Some((start, _)) => {
            format!("{}://…' (pass --url before each URL)\n", escape_control_characters(start))
        }
        None => escape_control_characters(line) + "\n",
    };
    message.lines().map(sanitize_line).collect()
}

/// Escapes DEL, C1 controls and bidirectional controls, which JSON permits unescaped but terminals
/// interpret.
pub(crate) fn escape_json(compact_json: &str) -> String {
    let mut output = String::with_capacity(compact_json.len());
    for character in compact_json.chars() {
        if character.is_control()
            || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            output.push_str(&format!(r"\u{:04x}", u32::from(character)));
        } else {
            output.push(character);
        }
    }
    output
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn printable_unicode_is_unchanged() {
        for text in ["", "order:{7} *", "it's \"x\"", "在庫", "ताला", r"a\b"] {
            assert_eq!(escape_control_characters(text), text);
        }
    }

    #[test]
    fn control_characters_are_escaped() {
        let output = escape_control_characters("\x1b[2J\t'\n\u{9b}\u{202e}");
        assert_eq!(output, r"\u{1b}[2J\t'\n\u{9b}\u{202e}");
    }

    #[test]
    fn json_escapes_c1_and_bidi_controls() {
        assert_eq!(escape_json("\"\u{9b}\u{202e}在\""), r#""\u009b\u202e在""#);
    }

    #[test]
    fn newline_and_literal_backslash_n_are_distinguishable() {
        assert_eq!(escape_name("a\nb"), r"a\nb");
        assert_eq!(escape_name(r"a\nb"), r"a\\nb");
    }
}

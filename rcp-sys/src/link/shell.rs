//! Commands in messages.

/// `text` as one word that is safe to show in a terminal and to paste into a shell.
pub(super) fn shell_word(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+".contains(c)) {
        text.into()
    } else if text.contains(char::is_control) {
        format!("$'{}'", text.as_bytes().escape_ascii())
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_one_word_in_a_command() {
        assert_eq!(shell_word("/usr/bin/rcp-cat"), "/usr/bin/rcp-cat");
        assert_eq!(shell_word("it's $HOME"), r"'it'\''s $HOME'");
        assert_eq!(shell_word("a\x1b'b"), r"$'a\x1b\'b'");
    }
}

//! The one place where names and values are quoted for Snowflake.

/// Puts a name in double quotes, which keeps its case.
pub fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Writes text as a string literal. Snowflake reads backslashes in those as escapes.
pub fn literal(text: &str) -> String {
    let mut quoted = String::with_capacity(text.len() + 2);
    quoted.push('\'');
    for character in text.chars() {
        match character {
            '\'' => quoted.push_str("''"),
            '\\' => quoted.push_str(r"\\"),
            '\0' => quoted.push_str(r"\u0000"),
            other => quoted.push(other),
        }
    }
    quoted.push('\'');
    quoted
}

/// Joins items with commas.
pub fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

/// Joins conditions with AND.
pub fn all_of(conditions: impl IntoIterator<Item = String>) -> String {
    conditions.into_iter().collect::<Vec<_>>().join(" AND ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_character_ends_a_quotation_early() {
        assert_eq!(identifier(r#"a"b"#), r#""a""b""#);
        assert_eq!(literal("a'b\\c\0"), r"'a''b\\c\u0000'");
    }
}

//! Rewrites a user's DDL statement for the target's table, if it is plainly about one table alone.

/// The statement with `replacement` in place of the table's name, which the user may have written
/// without its schema. `None` unless it is one ALTER TABLE or CREATE TABLE on a table of that name.
pub fn retarget(statement: &str, table: &str, replacement: &str) -> Option<String> {
    let statement = statement.trim().trim_end_matches(';');
    // Without parsing the rest, these could hide a second statement.
    if [";", "--", "/*", "$"].iter().any(|token| statement.contains(token)) {
        return None;
    }
    let after_verb = strip_keyword(statement, "ALTER").or(strip_keyword(statement, "CREATE"))?;
    let mut from_name = strip_keyword(after_verb, "TABLE")?;
    for optional in ["IF", "NOT", "EXISTS", "ONLY"] {
        if let Some(rest) = strip_keyword(from_name, optional) {
            from_name = rest;
        }
    }
    let before_name = &statement[..statement.len() - from_name.len()];
    let (name, after_name) = split_table_name(from_name);
    if name.to_lowercase() != table.to_lowercase() {
        return None;
    }
    Some(format!("{before_name}{replacement}{after_name}"))
}

/// What follows the keyword and the white space after it, if the text starts with them.
fn strip_keyword<'a>(text: &'a str, keyword: &str) -> Option<&'a str> {
    let (word, rest) = text.split_at_checked(keyword.len())?;
    let is_keyword = word.eq_ignore_ascii_case(keyword) && rest.starts_with(char::is_whitespace);
    if is_keyword { Some(rest.trim_start()) } else { None }
}

/// Reads the qualified name that the text starts with. Returns its last part, without quotes, and
/// the text that follows it.
fn split_table_name(text: &str) -> (String, &str) {
    let mut last_part = String::new();
    let mut closing_quote = None;
    for (offset, character) in text.char_indices() {
        match (closing_quote, character) {
            (Some(closing), _) if character == closing => closing_quote = None,
            (Some(_), _) => last_part.push(character),
            (None, '"') => closing_quote = Some('"'),
            (None, '[') => closing_quote = Some(']'),
            (None, '.') => last_part.clear(),
            (None, _) if character.is_whitespace() || character == '(' => {
                return (last_part, &text[offset..]);
            }
            (None, _) => last_part.push(character),
        }
    }
    (last_part, "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_statement_on_this_table_is_retargeted() {
        let retargeted = |statement| retarget(statement, "a b", "s.T");
        assert_eq!(
            retargeted(" alter table dbo.[A b] ADD c int;\n").unwrap(),
            "alter table s.T ADD c int"
        );
        assert_eq!(
            retargeted("CREATE TABLE IF NOT EXISTS \"a b\"(c int)").unwrap(),
            "CREATE TABLE IF NOT EXISTS s.T(c int)"
        );
        for other in [
            "ALTER TABLE parent ADD c int",
            "ALTER TABLE [a b] ADD c int; DELETE x",
            "CALL migrate()",
            "ALTER TABLE",
        ] {
            assert_eq!(retargeted(other), None, "{other}");
        }
    }
}

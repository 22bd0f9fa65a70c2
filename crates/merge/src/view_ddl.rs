//! Reads what GET_DDL gives for a view. No I/O.

/// Whether a view has what CREATE OR REPLACE would take from it: policies, tags, or being secure.
///
/// GET_DDL puts each policy and tag in a WITH clause before the query, also one whose name the role
/// may not see. WITH and AS are reserved, so no name is spelt like them without quotes.
pub(crate) fn has_policies(ddl: &str) -> bool {
    let unquoted = blank_out_quotes(ddl).to_uppercase();
    let is_in_word = |c: char| c.is_alphanumeric() || c == '_' || c == '$';
    let words = unquoted.split(|c| !is_in_word(c)).filter(|word| !word.is_empty());
    let header: Vec<_> = words.take_while(|&word| word != "AS").collect();
    header.starts_with(&["CREATE", "OR", "REPLACE", "SECURE"]) || header.contains(&"WITH")
}

/// Replaces string literals and quoted names with spaces.
fn blank_out_quotes(sql: &str) -> String {
    let mut rest = String::new();
    let mut open_quote = None;
    let mut characters = sql.chars();
    while let Some(character) = characters.next() {
        match (open_quote, character) {
            (None, '\'' | '"') => {
                open_quote = Some(character);
                rest.push(' ');
            }
            (None, _) => rest.push(character),
            (Some('\''), '\\') => {
                characters.next();
            }
            (Some(quote), _) if quote == character => open_quote = None,
            (Some(_), _) => {}
        }
    }
    rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_clauses_before_the_query_count() {
        for (header, expected) in [
            ("view V(ID, POLICY, TAG, SECURE, PAID_WITH)", false),
            (r#"view "with"("it's", "A"" WITH") COMMENT='it''s \' with'"#, false),
            ("view V(\n\t\"AS\",\n\tNOTE WITH MASKING POLICY #unknown_policy\n)", true),
            ("view V(ID) COMMENT='as' WITH ROW ACCESS POLICY D.S.P ON (ID)", true),
            ("view V(ID with tag (D.S.T='x'))", true),
            ("secure view V(ID)", true),
        ] {
            let ddl = format!("create or replace {header} as WITH T AS (SELECT 1) SELECT * FROM T");
            assert_eq!(has_policies(&ddl), expected, "{header}");
        }
    }
}

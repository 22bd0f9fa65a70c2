//! The `value=` of a rule: what a column is to hold.

use piste_model::{Column, Term};

use crate::parser::{Parser, is_word_character};

/// What a rule puts in a column.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    /// The text of a literal. `None` is NULL.
    Constant(Option<String>),
    /// The column's own value, less what the new type has no room for.
    Cut,
    /// The hash of the named column, or of the column's own value.
    Hash(Option<String>),
    /// Another column's name, or a formula in the target's SQL.
    Expression(Vec<Token>),
}

/// A word, a quotation or one other character of an expression. piste does not parse the SQL: it
/// only has to find the names of columns in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Token {
    written: String,
    meaning: TokenMeaning,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum TokenMeaning {
    /// It names a column, if the table has one of this name.
    Name(String),
    /// A string in single quotes, with this content.
    Literal(String),
    Other,
}

impl Token {
    fn name(&self) -> Option<&str> {
        match &self.meaning {
            TokenMeaning::Name(name) => Some(name),
            TokenMeaning::Literal(_) | TokenMeaning::Other => None,
        }
    }

    /// The index of the column that it names, if it names one.
    pub(crate) fn column(&self, columns: &[Column]) -> Option<usize> {
        find_column(columns, self.name()?)
    }

    /// As SQL that goes to the target as it was written.
    pub(crate) fn to_sql(&self) -> Term {
        Term::Sql(self.written.clone())
    }

    fn is(&self, word: &str) -> bool {
        self.written.eq_ignore_ascii_case(word)
    }
}

/// The index of the column with this name. An exact match wins over one in another letter case.
pub(crate) fn find_column(columns: &[Column], name: &str) -> Option<usize> {
    if let Some(exact) = columns.iter().position(|column| column.name == name) {
        return Some(exact);
    }
    columns.iter().position(|column| column.name.to_lowercase() == name.to_lowercase())
}

impl Value {
    /// `None` if the text is empty, holds a semicolon, or leaves a quotation open.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let is_number = text.parse::<f64>().is_ok() && text.ends_with(|c: char| c.is_ascii_digit());
        if is_number {
            return Some(Self::Constant(Some(text.to_owned())));
        }
        let tokens = tokenize(text)?;
        let visible: Vec<_> =
            tokens.iter().filter(|token| !token.written.trim().is_empty()).collect();
        Some(match visible[..] {
            [] => return None,
            [Token { meaning: TokenMeaning::Literal(content), .. }] => {
                Self::Constant(Some(content.clone()))
            }
            [word] if word.is("null") => Self::Constant(None),
            [word] if word.is("cut") => Self::Cut,
            [word] if word.is("hash") => Self::Hash(None),
            [word, open, Token { meaning: TokenMeaning::Name(column), .. }, close]
                if word.is("hash") && open.is("(") && close.is(")") =>
            {
                Self::Hash(Some(column.clone()))
            }
            _ => Self::Expression(tokens),
        })
    }
}

/// Splits the text into tokens, keeping its white space.
fn tokenize(text: &str) -> Option<Vec<Token>> {
    let mut parser = Parser::new(text);
    let mut tokens = Vec::new();
    loop {
        let start = parser.offset();
        let Some(first) = parser.next_char() else { return Some(tokens) };
        let meaning = match first {
            ';' => return None,
            '\'' => TokenMeaning::Literal(parser.quoted(first).ok()?),
            '"' | '[' => TokenMeaning::Name(parser.quoted(first).ok()?),
            _ if is_word_character(first) => {
                parser.take_while(is_word_character);
                // As in `upper(name)` and `DATE '2024-01-01'`.
                let is_function_or_type = parser.rest().trim_start().starts_with(['(', '\'']);
                if is_function_or_type {
                    TokenMeaning::Other
                } else {
                    TokenMeaning::Name(parser.text_since(start).to_owned())
                }
            }
            _ => TokenMeaning::Other,
        };
        tokens.push(Token { written: parser.text_since(start).to_owned(), meaning });
    }
}

#[cfg(test)]
#[test]
fn only_a_whole_call_of_hash_names_its_column() {
    assert_eq!(Value::parse("hash( a )"), Some(Value::Hash(Some("a".into()))));
    assert!(matches!(Value::parse("hash(a+"), Some(Value::Expression(_))));
}

use std::iter::Peekable;
use std::str::CharIndices;

use piste_model::TableName;

use crate::mask::{Mask, Pattern};

const MAX_RULE_ID: u32 = 1_000_000;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem} (at character {character})")]
pub struct MaskError {
    problem: String,
    character: usize,
}

/// Masks, each with what `option` makes of the text after its colon.
pub(crate) fn parse_list<T>(
    text: &str,
    option: impl Fn(Option<&str>) -> Result<T, String>,
) -> Result<Vec<(Mask, T)>, MaskError> {
    let mut parser = Parser::new(text);
    let mut masks = Vec::new();
    loop {
        parser.skip(|c| is_separator(c) || c.is_whitespace());
        if parser.is_at_end() {
            return Ok(masks);
        }
        let mask = parser.mask()?;
        let (colon, start) = (parser.eat(':'), parser.offset());
        parser.skip(|c| !is_separator(c));
        let written = colon.then_some(&text[start..parser.offset()]);
        masks.push((mask, option(written).map_err(|problem| parser.error(start, problem))?));
    }
}

/// Exact names, as `schema.table`, written like masks.
pub fn table_names(text: &str) -> Result<Vec<TableName>, MaskError> {
    let name =
        |mask: &Mask| match (&mask.schema.0[..], &mask.table.0[..]) {
            ([schema], [table]) => Ok(TableName::new(schema, table)),
            _ => Err(Parser::new(text)
                .error(text.find('%').unwrap_or(0), "names must be exact, without %")),
        };
    text.parse::<crate::Masks>()?.iter().map(name).collect()
}

fn is_separator(c: char) -> bool {
    matches!(c, ',' | ';' | '\n' | '\r')
}

pub(crate) struct Parser<'a> {
    text: &'a str,
    chars: Peekable<CharIndices<'a>>,
    /// Within a rule's parentheses, where `)` ends a name.
    enclosed: bool,
}

impl<'a> Parser<'a> {
    pub(crate) fn new(text: &'a str) -> Self {
        Self { text, chars: text.char_indices().peekable(), enclosed: false }
    }

    pub(crate) fn offset(&mut self) -> usize {
        self.chars.peek().map_or(self.text.len(), |&(offset, _)| offset)
    }

    pub(crate) fn rest(&mut self) -> &'a str {
        &self.text[self.offset()..]
    }

    pub(crate) fn is_at_end(&mut self) -> bool {
        self.chars.peek().is_none()
    }

    pub(crate) fn next_if(&mut self, accept: impl Fn(char) -> bool) -> Option<char> {
        self.chars.next_if(|&(_, c)| accept(c)).map(|(_, c)| c)
    }

    /// Returns what it has passed.
    pub(crate) fn skip(&mut self, accept: impl Fn(char) -> bool) -> &'a str {
        let start = self.offset();
        while self.next_if(&accept).is_some() {}
        &self.text[start..self.offset()]
    }

    /// Passes spaces, and the character if it follows them.
    pub(crate) fn eat(&mut self, wanted: char) -> bool {
        self.skip(|c| c.is_whitespace() && !is_separator(c));
        self.next_if(|c| c == wanted).is_some()
    }

    pub(crate) fn expect(&mut self, wanted: char, form: &str) -> Result<(), MaskError> {
        self.skip(char::is_whitespace);
        if self.eat(wanted) {
            Ok(())
        } else {
            Err(self.error_here(format!("{wanted} is missing: write {form}")))
        }
    }

    pub(crate) fn word(&mut self) -> &'a str {
        self.skip(char::is_whitespace);
        self.skip(|c| c.is_alphanumeric() || c == '_')
    }

    /// Passes the word NULL, if it stands for a whole name.
    pub(crate) fn eat_null(&mut self) -> bool {
        self.skip(char::is_whitespace);
        let found = self.rest().split_at_checked(4).is_some_and(|(word, rest)| {
            word.eq_ignore_ascii_case("null") && rest.trim_start().starts_with([':', ')', ','])
        });
        if found {
            self.word();
        }
        found
    }

    pub(crate) fn error(&self, offset: usize, problem: impl Into<String>) -> MaskError {
        MaskError { problem: problem.into(), character: self.text[..offset].chars().count() + 1 }
    }

    pub(crate) fn error_here(&mut self, problem: impl Into<String>) -> MaskError {
        let offset = self.offset();
        self.error(offset, problem)
    }

    /// Reads `ID,rule=(`.
    pub(crate) fn open_rule(&mut self, form: &str) -> Result<u32, MaskError> {
        let id = self.word().parse().ok().filter(|id| *id <= MAX_RULE_ID);
        let id = id.ok_or_else(|| {
            self.error(
                0,
                format!("it must start with an id of at most {MAX_RULE_ID}: write {form}"),
            )
        })?;
        self.expect(',', form)?;
        if !self.word().eq_ignore_ascii_case("rule") {
            return Err(self.error_here(format!("rule= is missing: write {form}")));
        }
        self.expect('=', form)?;
        self.expect('(', form)?;
        self.enclosed = true;
        Ok(id)
    }

    /// Reads `)` and the optional description, which is only for people.
    pub(crate) fn close_rule(&mut self, form: &str) -> Result<(), MaskError> {
        self.expect(')', form)?;
        let described =
            self.eat(',') && self.word().eq_ignore_ascii_case("description") && self.eat('=');
        // A shell may have taken the description's quotes, so only a second rule shows its end.
        let swallows = self.rest().to_lowercase().replace(' ', "").contains(",rule=(");
        if (described && !swallows) || self.rest().trim().is_empty() {
            return Ok(());
        }
        Err(self.error_here("only ,description=\"text\" may follow the closing parenthesis"))
    }

    /// Reads up to one of `ends` that is outside quotes and parentheses.
    pub(crate) fn balanced(&mut self, ends: &[char]) -> Result<&'a str, MaskError> {
        let (start, mut depth) = (self.offset(), 0_usize);
        while let Some(c) = self.next_if(|c| depth > 0 || !ends.contains(&c)) {
            match c {
                '(' => depth += 1,
                ')' => depth = depth.saturating_sub(1),
                '[' => self.quoted(']', &mut String::new())?,
                '"' | '\'' => self.quoted(c, &mut String::new())?,
                _ => {}
            }
        }
        Ok(self.text[start..self.offset()].trim())
    }

    /// `schema.table`, whatever follows.
    pub(crate) fn two_parts(&mut self) -> Result<Mask, MaskError> {
        let start = self.offset();
        let schema = self.pattern()?;
        if !self.eat('.') {
            let written = self.text[start..self.offset()].trim();
            let problem = format!("'{written}' has no schema: write schema.table, as in dbo.%");
            return Err(self.error(start, problem));
        }
        let table = self.pattern()?;
        Ok(Mask { written: self.text[start..self.offset()].trim().to_owned(), schema, table })
    }

    pub(crate) fn mask(&mut self) -> Result<Mask, MaskError> {
        let mask = self.two_parts()?;
        if self.rest().starts_with('.') {
            return Err(self.error_here("a mask has two parts, schema.table: put a comma between masks, and [brackets] round a name that holds a dot"));
        }
        Ok(mask)
    }

    pub(crate) fn pattern(&mut self) -> Result<Pattern, MaskError> {
        self.skip(|c| c.is_whitespace() && !is_separator(c));
        let start = self.offset();
        let (mut pieces, mut piece) = (Vec::new(), String::new());
        // Spaces count only within a name, so they wait here for what follows them.
        let mut spaces = String::new();
        let ends: &[char] = if self.enclosed { &['.', ':', ')'] } else { &['.', ':'] };
        while let Some(c) = self.next_if(|c| !is_separator(c) && !ends.contains(&c)) {
            if c.is_whitespace() {
                spaces.push(c);
                continue;
            }
            piece.extend(spaces.drain(..));
            match c {
                '%' => pieces.push(std::mem::take(&mut piece)),
                '[' => self.quoted(']', &mut piece)?,
                '"' => self.quoted('"', &mut piece)?,
                '*' => {
                    let offset = self.offset() - 1;
                    return Err(self.error(offset, "the wildcard is %, not *; a star is [*]"));
                }
                _ => piece.push(c),
            }
        }
        if pieces.is_empty() && piece.is_empty() {
            return Err(self.error(start, "a name is missing: write schema.table, as in dbo.%"));
        }
        pieces.push(piece);
        Ok(Pattern(pieces))
    }

    /// Reads up to `close`, which stands for itself when doubled.
    pub(crate) fn quoted(&mut self, close: char, piece: &mut String) -> Result<(), MaskError> {
        let opened = self.offset() - 1;
        while let Some(c) = self.next_if(|_| true) {
            if c == close && self.next_if(|c| c == close).is_none() {
                return Ok(());
            }
            piece.push(c);
        }
        Err(self.error(opened, format!("the closing {close} is missing")))
    }
}

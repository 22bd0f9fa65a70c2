//! The parts of the grammar that masks, rules and filters share.

use std::iter::Peekable;
use std::str::CharIndices;

use crate::Mask;
use crate::pattern::Pattern;

const MAX_RULE_ID: u32 = 1_000_000;

/// A syntax error in a mask, a rule or a filter.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem} (at character {character})")]
pub struct MaskError {
    problem: String,
    /// Counted from 1.
    character: usize,
}

/// Whether the character separates the masks of a list.
pub(crate) fn is_separator(c: char) -> bool {
    matches!(c, ',' | ';' | '\n' | '\r')
}

pub(crate) fn is_word_character(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// A cursor over the text of one parameter. Where a method takes a `syntax`, that is the form of
/// the whole parameter, which an error shows to the operator.
pub(crate) struct Parser<'a> {
    text: &'a str,
    chars: Peekable<CharIndices<'a>>,
    /// The cursor is within a rule's parentheses, where `)` ends a name.
    in_rule: bool,
}

impl<'a> Parser<'a> {
    pub(crate) fn new(text: &'a str) -> Self {
        Self { text, chars: text.char_indices().peekable(), in_rule: false }
    }

    /// The byte offset of the next character.
    pub(crate) fn offset(&mut self) -> usize {
        self.chars.peek().map_or(self.text.len(), |&(offset, _)| offset)
    }

    /// The text that has not been read.
    pub(crate) fn rest(&mut self) -> &'a str {
        &self.text[self.offset()..]
    }

    /// The text that has been read since the offset `start`.
    pub(crate) fn text_since(&mut self, start: usize) -> &'a str {
        &self.text[start..self.offset()]
    }

    pub(crate) fn is_at_end(&mut self) -> bool {
        self.chars.peek().is_none()
    }

    pub(crate) fn next_char(&mut self) -> Option<char> {
        self.chars.next().map(|(_, c)| c)
    }

    fn next_if(&mut self, accept: impl Fn(char) -> bool) -> Option<char> {
        self.chars.next_if(|&(_, c)| accept(c)).map(|(_, c)| c)
    }

    /// Reads characters for as long as they are accepted, and returns them.
    pub(crate) fn take_while(&mut self, accept: impl Fn(char) -> bool) -> &'a str {
        let start = self.offset();
        while self.next_if(&accept).is_some() {}
        self.text_since(start)
    }

    /// Skips white space within the line. A line break may separate masks.
    fn skip_spaces(&mut self) {
        self.take_while(|c| c.is_whitespace() && !is_separator(c));
    }

    /// Skips white space, including line breaks.
    fn skip_whitespace(&mut self) {
        self.take_while(char::is_whitespace);
    }

    /// Skips spaces, and reads the character if it comes next. Returns whether it did.
    pub(crate) fn eat(&mut self, wanted: char) -> bool {
        self.skip_spaces();
        self.next_if(|c| c == wanted).is_some()
    }

    /// Skips white space, and reads a character that must come next.
    pub(crate) fn expect(&mut self, wanted: char, syntax: &str) -> Result<(), MaskError> {
        self.skip_whitespace();
        if !self.eat(wanted) {
            return Err(self.error_here(format!("{wanted} is missing: write {syntax}")));
        }
        Ok(())
    }

    /// Skips white space, and reads letters, digits and underscores. The result may be empty.
    pub(crate) fn word(&mut self) -> &'a str {
        self.skip_whitespace();
        self.take_while(is_word_character)
    }

    /// Reads the word NULL, if it comes next and stands for a whole name. Returns whether it did.
    pub(crate) fn eat_null(&mut self) -> bool {
        self.skip_whitespace();
        let Some((word, after)) = self.rest().split_at_checked("null".len()) else { return false };
        let ends_name = after.trim_start().starts_with([':', ')', ',']);
        let found = word.eq_ignore_ascii_case("null") && ends_name;
        if found {
            self.word();
        }
        found
    }

    /// An error that points at this byte offset.
    pub(crate) fn error(&self, offset: usize, problem: impl Into<String>) -> MaskError {
        MaskError { problem: problem.into(), character: self.text[..offset].chars().count() + 1 }
    }

    /// An error that points at the next character.
    pub(crate) fn error_here(&mut self, problem: impl Into<String>) -> MaskError {
        let offset = self.offset();
        self.error(offset, problem)
    }

    /// Reads `ID,rule=(`, and returns the id.
    pub(crate) fn open_rule(&mut self, syntax: &str) -> Result<u32, MaskError> {
        let Ok(id @ ..=MAX_RULE_ID) = self.word().parse() else {
            let problem =
                format!("it must start with an id of at most {MAX_RULE_ID}: write {syntax}");
            return Err(self.error(0, problem));
        };
        self.expect(',', syntax)?;
        if !self.word().eq_ignore_ascii_case("rule") {
            return Err(self.error_here(format!("rule= is missing: write {syntax}")));
        }
        self.expect('=', syntax)?;
        self.expect('(', syntax)?;
        self.in_rule = true;
        Ok(id)
    }

    /// Reads `)` and the optional description, which is only for people.
    pub(crate) fn close_rule(&mut self, syntax: &str) -> Result<(), MaskError> {
        self.expect(')', syntax)?;
        let has_description =
            self.eat(',') && self.word().eq_ignore_ascii_case("description") && self.eat('=');
        // A shell may have taken the description's quotes, so only a second rule shows its end.
        let has_second_rule = self.rest().to_lowercase().replace(' ', "").contains(",rule=(");
        if (has_description && !has_second_rule) || self.rest().trim().is_empty() {
            return Ok(());
        }
        Err(self.error_here("only ,description=\"text\" may follow the closing parenthesis"))
    }

    /// Reads up to the first of `ends` that is outside quotes and parentheses, or to the end.
    pub(crate) fn balanced_until(&mut self, ends: &[char]) -> Result<&'a str, MaskError> {
        let start = self.offset();
        let mut depth = 0_usize;
        while let Some(c) = self.next_if(|c| depth > 0 || !ends.contains(&c)) {
            match c {
                '(' => depth += 1,
                ')' => depth = depth.saturating_sub(1),
                '[' | '"' | '\'' => {
                    self.quoted(c)?;
                }
                _ => {}
            }
        }
        Ok(self.text_since(start).trim())
    }

    /// Reads `schema.table`. A third part may follow, as in a rule for columns.
    pub(crate) fn schema_and_table(&mut self) -> Result<Mask, MaskError> {
        let start = self.offset();
        let schema = self.pattern()?;
        if !self.eat('.') {
            let written = self.text_since(start).trim();
            let problem = format!("'{written}' has no schema: write schema.table, as in dbo.%");
            return Err(self.error(start, problem));
        }
        let table = self.pattern()?;
        Ok(Mask { written: self.text_since(start).trim().to_owned(), schema, table })
    }

    /// Reads `schema.table`, and refuses a third part.
    pub(crate) fn mask(&mut self) -> Result<Mask, MaskError> {
        let mask = self.schema_and_table()?;
        if self.rest().starts_with('.') {
            return Err(self.error_here(
                "a mask has two parts, schema.table: put a comma between masks, and [brackets] \
                 round a name that holds a dot",
            ));
        }
        Ok(mask)
    }

    /// Reads one part of a mask. Within brackets or double quotes every character is literal.
    pub(crate) fn pattern(&mut self) -> Result<Pattern, MaskError> {
        self.skip_spaces();
        let start = self.offset();
        let mut pieces = Vec::new();
        let mut piece = String::new();
        // Spaces count only within a name, so they wait here for what follows them.
        let mut pending_spaces = String::new();
        let ends: &[char] = if self.in_rule { &['.', ':', ')'] } else { &['.', ':'] };
        while let Some(c) = self.next_if(|c| !is_separator(c) && !ends.contains(&c)) {
            if c.is_whitespace() {
                pending_spaces.push(c);
                continue;
            }
            piece.push_str(&pending_spaces);
            pending_spaces.clear();
            match c {
                '%' => pieces.push(std::mem::take(&mut piece)),
                '[' | '"' => piece.push_str(&self.quoted(c)?),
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
        Ok(Pattern { pieces })
    }

    /// Reads the rest of a quotation whose `opening` quote or bracket has just been read, and
    /// returns its content. The closing character stands for itself when it is doubled.
    pub(crate) fn quoted(&mut self, opening: char) -> Result<String, MaskError> {
        let start = self.offset() - 1;
        let closing = if opening == '[' { ']' } else { opening };
        let mut content = String::new();
        while let Some(c) = self.next_char() {
            if c == closing {
                let is_doubled = self.next_if(|c| c == closing).is_some();
                if !is_doubled {
                    return Ok(content);
                }
            }
            content.push(c);
        }
        Err(self.error(start, format!("the closing {closing} is missing")))
    }
}

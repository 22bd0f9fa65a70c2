//! Matches one name against a pattern in which `%` is any run of characters.

/// One part of a mask, such as its schema. Letter case is ignored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pattern {
    /// The literal text between the `%` signs. There is one piece more than there are signs.
    pub(crate) pieces: Vec<String>,
}

impl Pattern {
    pub(crate) fn matches(&self, name: &str) -> bool {
        self.captures(name).is_some()
    }

    /// The text that each `%` stands for, if the name matches. Each takes as little as it can.
    fn captures<'a>(&self, name: &'a str) -> Option<Vec<&'a str>> {
        let (first, others) = self.pieces.split_first()?;
        let mut rest = strip_prefix_any_case(name, first)?;
        let mut captures = Vec::new();
        for (index, piece) in others.iter().enumerate() {
            let is_last = index + 1 == others.len();
            let (captured, after) =
                split_around(rest, piece).find(|(_, after)| !is_last || after.is_empty())?;
            captures.push(captured);
            rest = after;
        }
        if rest.is_empty() { Some(captures) } else { None }
    }

    /// As a pattern for SQL's LIKE, with a backslash as the escape.
    pub(crate) fn to_like(&self) -> String {
        let escape =
            |piece: &String| piece.replace('\\', "\\\\").replace('%', "\\%").replace('_', "\\_");
        let escaped: Vec<_> = self.pieces.iter().map(escape).collect();
        escaped.join("%")
    }

    /// The number of `%` signs.
    pub(crate) fn wildcards(&self) -> usize {
        self.pieces.len() - 1
    }

    /// The one name that this matches, if it has no `%`.
    pub(crate) fn exact_name(&self) -> Option<&str> {
        match self.pieces.as_slice() {
            [name] => Some(name),
            _ => None,
        }
    }

    /// The new name of `name`, which matches `source`. Each `%` here stands for what the same `%`
    /// of `source` matched, or for the whole name if `source` has none.
    pub(crate) fn rename(&self, source: &Self, name: &str) -> String {
        // The same pattern on both sides keeps the name, in its own letter case.
        if self == source && self.wildcards() > 0 {
            return name.to_owned();
        }
        let captures = match source.captures(name) {
            Some(captures) if !captures.is_empty() => captures,
            _ => vec![name],
        };
        let mut renamed = self.pieces[0].clone();
        for (captured, piece) in captures.into_iter().zip(&self.pieces[1..]) {
            renamed.push_str(captured);
            renamed.push_str(piece);
        }
        renamed
    }
}

/// What follows `prefix` at the start of `text`, in any letter case.
fn strip_prefix_any_case<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let mut rest = text.chars();
    for wanted in prefix.chars() {
        if !rest.next()?.to_lowercase().eq(wanted.to_lowercase()) {
            return None;
        }
    }
    Some(rest.as_str())
}

/// For each occurrence of `piece` in `text`, from the left: the text before it and after it.
fn split_around<'a>(text: &'a str, piece: &str) -> impl Iterator<Item = (&'a str, &'a str)> {
    let starts = text.char_indices().map(|(start, _)| start).chain([text.len()]);
    starts.filter_map(move |start| {
        let (before, rest) = text.split_at(start);
        Some((before, strip_prefix_any_case(rest, piece)?))
    })
}

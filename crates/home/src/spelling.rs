//! Suggests what a mistyped name was meant to be.

use piste_model::Error;

/// Only so many characters of a name are compared, since the cost grows with its length.
const MAX_COMPARED_CHARS: usize = 100;

/// The error for a name that is no parameter, with the nearest of those that are.
///
/// A name that looks like a URL may have a password in it, and is not shown.
pub fn unknown_parameter<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    if typed.contains([':', '/', '@']) {
        return Error::usage(
            "a word looks like a URL: give server, port, dbname, user and password as name=value",
        );
    }
    let suggestion = nearest(typed, known).unwrap_or_default();
    Error::usage(format!("unknown parameter '{typed}': did you mean {suggestion}?"))
}

/// The candidate that is spelled most like `typed`.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed: String = typed.to_lowercase().chars().take(MAX_COMPARED_CHARS).collect();
    let likeness =
        |name: &str| strsim::normalized_damerau_levenshtein(&typed, &name.to_lowercase());
    candidates.into_iter().max_by(|one, other| likeness(one).total_cmp(&likeness(other)))
}

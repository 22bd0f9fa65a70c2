//! Suggests what a mistyped name was meant to be.

use piste_model::Error;

use crate::disclosure::{is_plain_name, names_secret, shown_name};

/// Only so many characters of a name are compared, since the cost grows with its length.
const MAX_COMPARED_CHARS: usize = 100;
/// A name is close to another if at most one in this many of its characters is wrong.
const CHARS_PER_MISTAKE: usize = 4;

/// The error for the pair at `index`, whose name is no parameter.
///
/// A name that may be part of a secret is not shown, unless it is close to a parameter's.
pub fn unknown_parameter<'a>(
    pairs: &[(String, String)],
    index: usize,
    known: impl IntoIterator<Item = &'a str>,
) -> Error {
    let Some((typed, value)) = pairs.get(index) else {
        return Error::internal("an unknown parameter was not given");
    };
    let previous = index.checked_sub(1).map(|before| pairs[before].0.as_str());
    if let Some(suggestion) = nearest(typed, known) {
        return Error::usage(format!("unknown parameter '{typed}': did you mean {suggestion}?"));
    }
    // Base64 ends in equals signs.
    let may_be_secret = !is_plain_name(typed.trim())
        || value.trim_start_matches('=').is_empty()
        || previous.is_some_and(names_secret);
    let problem = match previous {
        _ if !may_be_secret => format!("unknown parameter '{typed}'"),
        Some(previous) => format!("the word after {} names no parameter", shown_name(previous)),
        None => "the first word names no parameter".to_owned(),
    };
    Error::usage(problem).advice("piste help parameters lists them")
}

/// The candidate that is spelled most like `typed`, if any is close.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed: String = typed.trim().to_lowercase().chars().take(MAX_COMPARED_CHARS).collect();
    let allowed = (typed.chars().count() / CHARS_PER_MISTAKE).clamp(1, 3);
    let mistakes =
        |name: &'a str| (strsim::damerau_levenshtein(&typed, &name.to_lowercase()), name);
    let (fewest, name) = candidates.into_iter().map(mistakes).min_by_key(|(count, _)| *count)?;
    (fewest <= allowed).then_some(name)
}

/// The end of a message that suggests the [`nearest`] candidate. Empty if none is close.
pub fn did_you_mean<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    nearest(typed, candidates).map(|name| format!(": did you mean {name}?")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_close_name_is_suggested() {
        let known = ["port", "password", "tlsca", "iotimeout", "dmlinclude"];
        assert_eq!(nearest("DML_Includ", known), Some("dmlinclude"));
        assert_eq!(nearest("prot", known), Some("port"));
        for typed in ["host", "instance", "schema", "applicationintent"] {
            assert_eq!(nearest(typed, known), None, "{typed}");
        }
    }
}

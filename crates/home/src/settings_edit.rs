//! Changes the text of a configuration file, and keeps what people have written in it. No I/O.

use piste_model::{Error, Result};
use toml_edit::{Array, Decor, DocumentMut, Item, RawString, Value};

use crate::files::FILE_VERSION;
use crate::parameters::is_repeated;
use crate::settings::Settings;

/// The text that gives `after`, from one that gives `before`.
///
/// A URL, and a name from another tool, are replaced with piste's own parameters. No comment is lost.
pub(crate) fn edited(text: &str, before: &Settings, after: &Settings) -> Result<String> {
    let mut document: DocumentMut =
        text.parse().map_err(|_| Error::transient("the configuration was changed meanwhile"))?;
    let old_values = before.stored();
    let mut to_write = after.stored();
    let mut has_version = false;
    // The comments of lines that go, which the next line takes over.
    let mut loose_comments = String::new();
    let mut removed_keys = Vec::new();
    for (mut key, item) in document.iter_mut() {
        let name = key.get().trim().to_lowercase();
        let Some(value) = item.as_value_mut() else { continue };
        let is_url = value.as_str().is_some_and(|text| before.is_url_pair(&name, text));
        let new_value = if is_url { None } else { to_write.remove(&name) };
        has_version |= name == "version";
        if new_value.is_none() && name != "version" {
            loose_comments += &comments_in(key.leaf_decor());
            loose_comments += &comments_of(value);
            removed_keys.push(key.get().to_owned());
            continue;
        }
        if let Some(new_value) = new_value.filter(|new| old_values.get(&name) != Some(new)) {
            replace_value(value, &new_value, is_repeated(&name))?;
        }
        let prefix = std::mem::take(&mut loose_comments) + text_of(key.leaf_decor().prefix());
        key.leaf_decor_mut().set_prefix(prefix);
    }
    for key in removed_keys {
        document.remove(&key);
    }
    if !has_version {
        to_write.insert("version".to_owned(), FILE_VERSION.into());
    }
    for (name, value) in to_write {
        document.insert(&name, Item::Value(editable(&value)?));
        if let Some(mut key) = document.key_mut(&name) {
            key.leaf_decor_mut().set_prefix(std::mem::take(&mut loose_comments));
        }
    }
    let trailing = loose_comments + text_of(Some(document.trailing()));
    document.set_trailing(trailing);
    Ok(document.to_string())
}

fn editable(value: &toml::Value) -> Result<Value> {
    value.to_string().parse().map_err(|_| Error::internal("a stored value is no TOML"))
}

fn text_of(raw: Option<&RawString>) -> &str {
    raw.and_then(RawString::as_str).unwrap_or_default()
}

/// The comments in a piece of white space, each as a whole line.
fn comment_lines(space: &str) -> String {
    let comments = space.lines().map(str::trim).filter(|line| line.starts_with('#'));
    comments.map(|comment| format!("{comment}\n")).collect()
}

fn comments_in(decor: &Decor) -> String {
    comment_lines(text_of(decor.prefix())) + &comment_lines(text_of(decor.suffix()))
}

/// The comments beside a value, and within it.
fn comments_of(value: &Value) -> String {
    let mut comments = String::new();
    if let Value::Array(array) = value {
        comments.extend(array.iter().map(comments_of));
        comments += &comment_lines(text_of(Some(array.trailing())));
    }
    comments + &comments_in(value.decor())
}

fn replace_value(old: &mut Value, new: &toml::Value, has_ids: bool) -> Result<()> {
    if let Value::Array(array) = old {
        let items: Vec<&str> = match new {
            toml::Value::Array(items) => items.iter().filter_map(toml::Value::as_str).collect(),
            other => other.as_str().unwrap_or_default().split(',').collect(),
        };
        replace_items(array, &items, has_ids);
        return Ok(());
    }
    let decor = old.decor().clone();
    *old = editable(new)?;
    *old.decor_mut() = decor;
    Ok(())
}

/// Gives an array these items. One that stays, or a rule that keeps its id, keeps its layout.
fn replace_items(array: &mut Array, items: &[&str], has_ids: bool) {
    let identity = |text: &str| {
        let id = text.split(',').next().filter(|_| has_ids);
        id.unwrap_or(text).trim().to_owned()
    };
    let mut old_items: Vec<Value> = array.iter().cloned().collect();
    let has_lines = old_items.iter().any(|old| text_of(old.decor().prefix()).contains('\n'));
    array.clear();
    for &item in items {
        let is_same = |old: &Value| old.as_str().is_some_and(|old| identity(old) == identity(item));
        let mut value = Value::from(item);
        match old_items.iter().position(is_same) {
            Some(index) => *value.decor_mut() = old_items.remove(index).decor().clone(),
            None if has_lines => value.decor_mut().set_prefix("\n    "),
            None => {}
        }
        array.push_formatted(value);
    }
    let loose_comments: String = old_items.iter().map(comments_of).collect();
    if !loose_comments.is_empty() {
        array.set_trailing(format!(
            "{}\n{loose_comments}",
            text_of(Some(array.trailing())).trim_end()
        ));
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use crate::{Home, Process};

    fn altered(text: &str, words: &str) -> String {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::locate(Some(folder.path().into())).unwrap();
        let process = Process::capture(1);
        let file = home.config_file(process);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(&file, text).unwrap();
        let mut settings = home.settings(process).unwrap();
        let pairs = words.split(' ').map(|word| word.split_once('=').unwrap());
        let pairs: Vec<_> = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        settings.update(&pairs, Path::new("/")).unwrap();
        home.save_settings(process, &settings).unwrap();
        assert!(home.settings(process).unwrap() == settings);
        std::fs::read_to_string(file).unwrap()
    }

    #[test]
    fn only_the_changed_lines_change() {
        let text = "# Ours\nversion = 1\n\n# Slow\nPoolingDelay = '5m'\nport = 1 # old\n# Gone\nuser = 'u' # who\n# End\n";
        let expected = "# Ours\nversion = 1\n\n# Slow\nPoolingDelay = '5m'\nport = 2 # old\n# Gone\n# who\nloadrate = 9\n# End\n";
        assert_eq!(altered(text, "port=2 user= loadrate=9"), expected);
    }

    #[test]
    fn the_comments_in_arrays_and_at_urls_stay() {
        let text = "# one\nurl = 'postgres://u@h:7/d' # two\ndmlinclude = [\n  'a.%', # three\n  'b.%', # four\n]\n\
                    map = [\n  # five\n  '1,rule=(a.%:b.%)',\n  # six\n  '2,rule=(c.%:d.%)' # seven\n]\nhost = 'x' # eight\n";
        let changed = altered(text, "dmlinclude=a.%,c.% map=1,rule=(a.%:z.%) map=2 port=8");
        for comment in ["one", "two", "three", "four", "five", "six", "seven", "eight"] {
            assert_eq!(changed.matches(&format!("# {comment}\n")).count(), 1, "{changed}");
        }
    }
}

//! Parses a `server` that names several hosts, or an instance of SQL Server.

/// One entry of a list of hosts.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ListedHost<'a> {
    pub(crate) name: &'a str,
    pub(crate) port: Option<u16>,
}

/// Parses `one:5433, other, [::1]:5434`. `None` for anything but such a list of two or more.
pub(crate) fn parse_host_list(text: &str) -> Option<Vec<ListedHost<'_>>> {
    let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    let hosts: Vec<_> = entries.map(parse_entry).collect::<Option<_>>()?;
    if hosts.len() > 1 { Some(hosts) } else { None }
}

/// Splits `host\INSTANCE` in two. Any other text is a host alone.
pub(crate) fn split_instance(text: &str) -> (&str, Option<&str>) {
    let is_name_character =
        |character: char| character.is_alphanumeric() || "_$#".contains(character);
    match text.split_once('\\') {
        Some((host, instance))
            if !host.is_empty()
                && !instance.is_empty()
                && instance.chars().all(is_name_character) =>
        {
            (host, Some(instance))
        }
        _ => (text, None),
    }
}

/// Parses `name`, `name:5433` or `[::1]:5433`.
pub(crate) fn parse_host(text: &str) -> Option<ListedHost<'_>> {
    let (name, port) = match text.rsplit_once(':') {
        // An IPv6 address has a port only if it is in brackets.
        Some((name, port)) if !name.contains(':') || name.ends_with(']') => {
            let port = port.parse().ok().filter(|&port| port > 0)?;
            (name, Some(port))
        }
        _ => (text, None),
    };
    Some(ListedHost { name: name.trim_start_matches('[').trim_end_matches(']'), port })
}

fn parse_entry(text: &str) -> Option<ListedHost<'_>> {
    let ListedHost { name, port } = parse_host(text)?;
    // Digits alone are a port after a comma, as SQL Server's tools write it.
    let is_port = name.bytes().all(|byte| byte.is_ascii_digit());
    if is_port || name.contains(['\\', '/', ' ']) {
        return None;
    }
    Some(ListedHost { name, port })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_host_may_have_its_own_port() {
        let expected = [("one", Some(5433)), ("::2", None), ("::1", Some(5434))]
            .map(|(name, port)| ListedHost { name, port });
        assert_eq!(parse_host_list("one:5433, ::2,[::1]:5434,").unwrap(), expected);
    }

    #[test]
    fn other_ways_to_write_one_server_are_no_list() {
        for text in ["one", "one:5433", "one,1433", r"one\instance,other", "one:0,other"] {
            assert_eq!(parse_host_list(text), None, "{text}");
        }
    }
}

//! Works out Snowflake's address from the settings `account`, `region` and `url`.

use piste_home::{Snowflake, Tls};
use piste_model::{Error, Result};
use reqwest::Url;

/// What may follow an account's name in place of a region.
const SPECIAL_DOMAINS: [&str; 2] = ["privatelink", "global"];

/// An account identifier, in lower case.
struct Account {
    name: String,
    region: Option<String>,
}

impl Account {
    /// Reads an account as people paste it: `name` or `name.region`, or either as a whole URL.
    fn parse(setting: &str) -> Self {
        let setting = setting.to_ascii_lowercase();
        let host = setting.strip_prefix("https://").unwrap_or(&setting);
        let account = host.split_once(".snowflakecomputing.").map_or(host, |(account, _)| account);
        match account.split_once('.') {
            Some((name, region)) => Self { name: name.to_owned(), region: Some(region.to_owned()) },
            None => Self { name: account.to_owned(), region: None },
        }
    }
}

/// The account's name as a login gives it: in upper case, and without its region.
pub(super) fn account_name(account: &str) -> String {
    Account::parse(account).name.to_ascii_uppercase()
}

/// The host that serves an account. Its region may be given in either setting.
fn host(account: &str, region: Option<&str>) -> Result<String> {
    let account = Account::parse(account);
    let region_setting = region.map(str::to_ascii_lowercase);
    if let Some(in_account) = &account.region
        && let Some(in_setting) = &region_setting
        && in_account != in_setting
    {
        return Err(Error::config(format!(
            "account names region {in_account}, and region names {in_setting}"
        )));
    }
    let name = account.name;
    // Every region's name has a hyphen.
    if let Some(rest) = &account.region
        && !rest.contains(['-', '.'])
        && !SPECIAL_DOMAINS.contains(&rest.as_str())
    {
        let problem = format!("account: {rest} is no region");
        return Err(Error::config(problem)
            .advice(format!("For an account of an organisation, write {name}-{rest}")));
    }
    let region = account.region.or(region_setting);
    let host = match region.as_deref() {
        None | Some("us-west-2") => format!("{name}.snowflakecomputing.com"),
        Some(region) if region.starts_with("cn-") => {
            format!("{name}.{region}.snowflakecomputing.cn")
        }
        Some(region) => format!("{name}.{region}.snowflakecomputing.com"),
    };
    // Anything else could send the password to another host.
    if !host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
        return Err(Error::config(
            "account and region hold only letters, digits, '-', '_' and '.'",
        ));
    }
    Ok(host.replace('_', "-"))
}

/// The address to which all requests go: the setting `url`, or else the account's host.
pub(super) fn base_url(settings: &Snowflake) -> Result<Url> {
    let url = match &settings.url {
        Some(url) if url.contains("://") => url.clone(),
        Some(host) => format!("https://{host}"),
        None => format!("https://{}", host(&settings.account, settings.region.as_deref())?),
    };
    let url =
        Url::parse(&url).map_err(|cause| Error::config(format!("url is malformed: {cause}")))?;
    match (url.scheme(), &settings.tls) {
        ("https", Tls::Off) => Err(Error::config("tls=off needs a url that starts with http://")),
        ("https" | "http", _) => Ok(url),
        _ => Err(Error::config("url must start with https:// or http://")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_follow_account_and_region() {
        for (account, region, expected) in [
            ("Acme-Prod_1", None, "acme-prod-1.snowflakecomputing.com"),
            ("xy12345", Some("us-west-2"), "xy12345.snowflakecomputing.com"),
            ("xy12345", Some("US-East-2.aws"), "xy12345.us-east-2.aws.snowflakecomputing.com"),
            ("xy12345.eu-west-1", None, "xy12345.eu-west-1.snowflakecomputing.com"),
            (
                "xy12345",
                Some("cn-northwest-1.aws"),
                "xy12345.cn-northwest-1.aws.snowflakecomputing.cn",
            ),
            ("https://acme-prod.snowflakecomputing.com/", None, "acme-prod.snowflakecomputing.com"),
        ] {
            assert_eq!(host(account, region).unwrap(), expected);
        }
        assert!(host("xy12345.eu-west-1", Some("us-east-1")).is_err());
        assert!(host("example.test-1/x?", None).is_err());
        assert!(host("ACME.PROD", None).unwrap_err().to_string().ends_with("write acme-prod"));
        assert!(host("acme-prod.privatelink", None).is_ok());
    }

    #[test]
    fn the_login_name_keeps_underscores_and_drops_the_region() {
        assert_eq!(account_name("acme_1.eu-west-1"), "ACME_1");
    }
}

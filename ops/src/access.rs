//! The flags that say who may use a server.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use axum::http::uri::Authority;
use baton_coordinator::http::{Access, Keys};

use crate::cli::secrets::keys;

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Access options")]
pub struct AccessArgs {
    /// Require this key, or one of several, for all but the health checks. Repeat it, or separate keys by commas
    #[arg(long, value_name = "KEY", env = "BATON_API_KEY", hide_env_values = true, value_delimiter = ',')]
    api_key: Vec<String>,
    /// A file of further keys, one to a line
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// A key that may also change the cluster, as `baton replan` does. Repeat it, or separate keys by commas
    #[arg(long, value_name = "KEY", value_delimiter = ',')]
    admin_key: Vec<String>,
    /// A file of further admin keys, one to a line
    #[arg(long, value_name = "FILE")]
    admin_key_file: Option<PathBuf>,
    /// Listen beyond loopback with no API key, so that anyone who can connect may use the model
    #[arg(long)]
    allow_unauthenticated: bool,
    /// Let pages from these origins, or from `*`, call the server from a browser [default: none]
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', value_parser = parse_origin)]
    allowed_origins: Vec<String>,
    /// With no API key, also answer to these host names, or to `*` [default: localhost, IP addresses and --host]
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = parse_host)]
    allowed_hosts: Vec<String>,
}

/// As browsers send it.
fn parse_origin(text: &str) -> Result<String, &'static str> {
    let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let has_scheme = origin.split_once("://").is_some_and(|(_, rest)| rest.parse::<Authority>().is_ok());
    let is_valid = has_scheme || origin == "*" || origin == "null";
    is_valid.then_some(origin).ok_or("expected an origin such as https://app.example or http://localhost:3000, or *")
}

fn parse_host(text: &str) -> Result<String, &'static str> {
    let authority: Authority = text.trim().parse().map_err(|_| "expected a host name such as baton.internal, or *")?;
    Ok(authority.host().trim_end_matches('.').into())
}

impl AccessArgs {
    /// For a server that is to listen on `host`, which has these `addresses`.
    pub fn open(self, host: &str, mut addresses: impl Iterator<Item = IpAddr>) -> Result<Access> {
        let api_keys = keys("--api-key", self.api_key, self.api_key_file)?;
        let admin_keys = keys("--admin-key", self.admin_key, self.admin_key_file)?;
        ensure!(
            admin_keys.iter().all(|key| !api_keys.contains(key)),
            "--admin-key is also an --api-key, so clients could change the cluster; make a key of its own"
        );
        let is_loopback = addresses.all(|address| address.to_canonical().is_loopback());
        if api_keys.is_empty() && !is_loopback {
            ensure!(
                self.allow_unauthenticated,
                "anyone who can reach {host} could use the model; set --api-key, or accept that with \
                 --allow-unauthenticated"
            );
            tracing::warn!("there is no --api-key, so anyone who can reach {host} can use the model");
        }
        Ok(Access {
            api_keys: Keys::new(&api_keys),
            admin_keys: Keys::new(&admin_keys),
            origins: self.allowed_origins,
            hosts: self.allowed_hosts.into_iter().chain([host.into()]).collect(),
            is_loopback,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_beyond_loopback_needs_an_api_key_or_consent() {
        let opens = |args: AccessArgs, host: &str| args.open(host, host.parse().into_iter()).is_ok();
        let hosts = ["0.0.0.0", "::", "127.0.0.2", "::1", "::ffff:127.0.0.1"];
        assert_eq!(hosts.map(|host| opens(AccessArgs::default(), host)), [false, false, true, true, true]);
        assert!(!opens(AccessArgs { admin_key: vec!["key".into()], ..AccessArgs::default() }, "0.0.0.0"));
        assert!(opens(AccessArgs { api_key: vec!["key".into()], ..AccessArgs::default() }, "0.0.0.0"));
        assert!(opens(AccessArgs { allow_unauthenticated: true, ..AccessArgs::default() }, "0.0.0.0"));
    }
}

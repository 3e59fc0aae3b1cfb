//! Asking a running coordinator something over HTTP.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Target {
    /// The coordinator
    #[arg(env = "BATON_URL", default_value = "http://127.0.0.1:8000")]
    url: String,
    #[command(flatten)]
    key: ApiKey,
}

#[derive(clap::Args)]
pub struct ApiKey {
    /// The server's API key, or its list of them with commas
    #[arg(long, value_name = "KEY", env = "BATON_API_KEY", hide_env_values = true, value_delimiter = ',')]
    api_key: Vec<String>,
    /// A file of keys, one on each line, whose first is used
    #[arg(long, value_name = "FILE", env = "BATON_API_KEY_FILE")]
    api_key_file: Option<PathBuf>,
}

pub struct Remote {
    agent: ureq::Agent,
    url: String,
    key: Option<String>,
}

impl ApiKey {
    pub fn first(&self) -> Result<Option<String>> {
        let file = self.api_key_file.clone().filter(|_| self.api_key.is_empty());
        Ok(crate::cli::secrets::keys("--api-key", self.api_key.clone(), file)?.into_iter().next())
    }
}

/// With a scheme, and no final slash.
pub fn base_url(url: &str) -> String {
    format!("{}{}", if url.contains("://") { "" } else { "http://" }, url.trim_end_matches('/'))
}

impl Target {
    pub fn open(&self) -> Result<Remote> {
        Remote::new(&self.url, &self.key)
    }
}

impl Remote {
    /// Sends this key instead, if there is one.
    pub fn with_key(self, key: Option<String>) -> Self {
        Self { key: key.or(self.key), ..self }
    }

    pub fn new(url: &str, key: &ApiKey) -> Result<Self> {
        let url = base_url(url);
        let key = key.first()?;
        let config = baton_topology::http_client(&url);
        Ok(Self { agent: config.timeout_global(Some(TIMEOUT)).build().into(), url, key })
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.read(self.authorised(self.agent.get(format!("{}{path}", self.url))).call())
    }

    pub fn post<T: DeserializeOwned>(&self, path: &str, body: Value) -> Result<T> {
        self.read(self.authorised(self.agent.post(format!("{}{path}", self.url))).send_json(body))
    }

    fn authorised<B>(&self, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        self.key.iter().fold(request, |request, key| request.header("authorization", format!("Bearer {key}")))
    }

    fn read<T: DeserializeOwned>(&self, reply: Result<ureq::http::Response<ureq::Body>, ureq::Error>) -> Result<T> {
        let mut reply = reply.with_context(|| format!("cannot reach {}", self.url))?;
        let stranger = || format!("{} is not a Baton coordinator of this version", self.url);
        match reply.status().as_u16() {
            200 => reply.body_mut().read_json().with_context(stranger),
            401 if self.key.is_some() => bail!("{} refused that API key", self.url),
            401 => bail!("{} wants its API key; give --api-key or set BATON_API_KEY", self.url),
            404 => bail!(stranger()),
            _ => {
                let reply: Value = reply.body_mut().read_json().with_context(stranger)?;
                bail!(reply["error"]["message"].as_str().map_or_else(stranger, String::from))
            }
        }
    }
}

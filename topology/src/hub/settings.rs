//! The variables that Hugging Face's own tools read.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

/// A mirror may send a request on to the hub itself, which needs the token too.
pub const HUB: &str = "https://huggingface.co";

#[derive(Clone)]
pub struct Settings {
    pub(super) endpoint: String,
    pub(super) cache: PathBuf,
    /// Baton's own cache.
    pub(super) own: PathBuf,
    pub(super) token: Option<String>,
    pub(super) offline: bool,
    /// The unit of waits between attempts, which tests shorten.
    pub(super) second: Duration,
}

impl Settings {
    pub fn from_environment() -> Self {
        Self::from_variables(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    pub(super) fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let user = PathBuf::from(variable("HOME").unwrap_or_default());
        let path =
            |name| variable(name).map(|path| path.strip_prefix("~/").map_or((&path).into(), |rest| user.join(rest)));
        let caches = path("XDG_CACHE_HOME").unwrap_or(user.join(".cache"));
        let home = path("HF_HOME").unwrap_or(caches.join("huggingface"));
        let token = variable("HF_TOKEN")
            .or_else(|| fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token"))).ok());
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        Self {
            endpoint: variable("HF_ENDPOINT").as_deref().unwrap_or(HUB).trim_end_matches('/').into(),
            cache: path("HF_HUB_CACHE").unwrap_or(home.join("hub")),
            own: path("BATON_CACHE").unwrap_or(caches.join("baton")),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: ["1", "on", "yes", "true"].contains(&offline.as_str()),
            second: Duration::from_secs(1),
        }
    }
}

/// Where Baton keeps what doesn't belong in the hub's own cache.
pub fn cache_folder() -> PathBuf {
    Settings::from_environment().own
}

//! Which stages a coordinator may use: a fixed list, or those registered in etcd.

#[cfg(feature = "etcd")]
mod etcd;

use std::path::PathBuf;

#[cfg(feature = "etcd")]
pub use etcd::Etcd;

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    /// `HOST:PORT`.
    pub address: String,
    /// Changes when a local stage is started again. Other stages are judged by whether they answer.
    pub instance: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Roster {
    pub members: Vec<Member>,
    /// The coordinator's term as the holder of the lock, or why it may not use the stages yet.
    pub term: Result<u64, String>,
}

impl Roster {
    pub fn fixed(addresses: impl IntoIterator<Item = String>) -> Self {
        Self { members: addresses.into_iter().map(|address| Member { address, instance: 0 }).collect(), term: Ok(0) }
    }
}

/// How to reach etcd.
#[derive(Clone, Default)]
pub struct EtcdSettings {
    pub endpoints: Vec<String>,
    /// Several clusters can share one etcd.
    pub cluster: String,
    /// A name and a password.
    pub user: Option<(String, String)>,
    /// PEM files: the authority to trust instead of the system's, and a client's certificate and key.
    pub authority: Option<PathBuf>,
    pub identity: Option<(PathBuf, PathBuf)>,
}

#[cfg(not(feature = "etcd"))]
pub use absent::Etcd;

#[cfg(not(feature = "etcd"))]
mod absent {
    use super::{EtcdSettings, Roster};
    use crate::Error;

    /// This build has no etcd client, so there can be none.
    pub enum Etcd {}

    impl Etcd {
        pub fn new(_: EtcdSettings) -> Result<Self, Error> {
            let advice = "install protoc (Debian's protobuf-compiler) and add `--features etcd` to `cargo install`";
            Err(Error::Etcd(format!("this build has no etcd support; {advice}, or list the stages with --stage")))
        }

        pub async fn stages(self) -> Result<Vec<String>, Error> {
            match self {}
        }

        pub async fn register(self, _: &str, _: &baton_wire::DeviceInfo, _: impl Future<Output = ()>) {}

        pub async fn lead(
            self,
            _: baton_wire::ModelId,
            _: tokio::sync::watch::Sender<Roster>,
            _: impl Future<Output = ()>,
        ) {
        }
    }
}

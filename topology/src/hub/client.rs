//! The hub's plain HTTP interface: a file's description, its bytes, resumed and verified, and ranges of them.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use data_encoding::HEXLOWER;
use indicatif::ProgressBar;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
use ureq::{Agent, RequestBuilder};

use super::progress::download_bar;
use crate::Sink;
use crate::weights::{digest_of, read_range};

const PATIENCE: Duration = Duration::from_secs(20);

/// A transfer is restarted from where it got to after this long, which bounds the wait on one that has stalled.
const TRANSFER_TURN: Duration = Duration::from_secs(120);

/// Attempts in a row that may bring no new byte.
const FRUITLESS_ATTEMPTS: u32 = 3;
const RETRY_STEP: Duration = Duration::from_millis(200);
const LIMIT_WINDOW_SECONDS: u64 = 300;
const MAX_RENAMES: usize = 5;
const BUFFER_BYTES: usize = 1 << 18;

#[derive(Debug)]
pub enum Failure {
    NotFound,
    Denied(u16),
    /// Too many requests, for so many more seconds.
    Limited(u64),
    Disk(io::Error),
    Transfer(String),
}

fn transfer(reason: impl ToString) -> Failure {
    Failure::Transfer(reason.to_string())
}

pub struct RemoteFile {
    pub commit: String,
    /// The SHA-256 of a large file, or the git hash of a small one.
    pub etag: String,
    size: Option<u64>,
    url: String,
}

/// HTTPS that trusts what the operating system trusts.
pub fn https() -> TlsConfig {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    TlsConfig::builder()
        .provider(TlsProvider::Rustls)
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(provider)
        .build()
}

pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

impl Client {
    pub fn new(endpoint: String, token: Option<String>) -> Self {
        let config = Agent::config_builder()
            .tls_config(https())
            .user_agent(concat!("baton/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(PATIENCE))
            .timeout_recv_response(Some(TRANSFER_TURN))
            .timeout_recv_body(Some(TRANSFER_TURN));
        Self { agent: config.build().into(), endpoint, token }
    }

    pub fn describe(&self, id: &str, revision: &str, name: &str) -> Result<RemoteFile, Failure> {
        let mut url = format!("{}/{id}/resolve/{revision}/{name}", self.endpoint);
        for _ in 0..MAX_RENAMES {
            let reply = checked(self.authorised(self.agent.head(&url)).config().max_redirects(0).build().call())?;
            let header = |name: &str| reply.headers().get(name).and_then(|value| value.to_str().ok());
            // A redirect within the hub leads to the description. One to its storage carries it in `x-linked-*`.
            if let Some(path) =
                header("location").filter(|location| location.starts_with('/') && !location.starts_with("//"))
            {
                let origin: Vec<_> = self.endpoint.split('/').take(3).collect();
                url = origin.join("/") + path;
                continue;
            }
            let etag =
                header("x-linked-etag").or(header("etag")).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
            let size = header("x-linked-size").or(header("content-length").filter(|_| reply.status().is_success()));
            return match (header("x-repo-commit"), etag) {
                (Some(commit), Some(etag)) if super::is_name(commit) && super::is_name(etag) => Ok(RemoteFile {
                    commit: commit.into(),
                    etag: etag.into(),
                    size: size.and_then(|size| size.parse().ok()),
                    url,
                }),
                _ => Err(transfer("the reply names no commit and version, so it is not from a hub")),
            };
        }
        Err(transfer("too many redirects"))
    }

    /// The head of the main branch, and the names of its files.
    pub fn list(&self, id: &str) -> Result<(String, Vec<String>), Failure> {
        let url = format!("{}/api/models/{id}/revision/main", self.endpoint);
        let about: serde_json::Value =
            checked(self.authorised(self.agent.get(&url)).call())?.body_mut().read_json().map_err(transfer)?;
        let commit = about["sha"].as_str().filter(|commit| super::is_name(commit));
        let names = about["siblings"].as_array().into_iter().flatten().filter_map(|file| file["rfilename"].as_str());
        let names = names.filter(|name| name.split('/').all(super::is_name)).map(String::from).collect();
        Ok((commit.ok_or(transfer("the reply names no commit, so it is not from a hub"))?.into(), names))
    }

    /// Completes the file at `partial`. What has arrived stays there for the next try, unless it proves wrong.
    pub fn download(&self, remote: &RemoteFile, name: &str, partial: &Path) -> Result<(), Failure> {
        let mut file = File::options().create(true).read(true).append(true).open(partial).map_err(Failure::Disk)?;
        let length = |file: &File| file.metadata().map(|metadata| metadata.len()).map_err(Failure::Disk);
        let bar = download_bar(name, remote.size.unwrap_or(0));
        let (mut fruitless, mut furthest) = (0, length(&file)?);
        while remote.size.is_none_or(|size| furthest < size) {
            let outcome = self.append(remote, length(&file)?, &mut file, &bar);
            fruitless = if length(&file)? > furthest { 0 } else { fruitless + 1 };
            furthest = furthest.max(length(&file)?);
            match outcome {
                Ok(()) => break,
                Err(Failure::Transfer(_)) if fruitless < FRUITLESS_ATTEMPTS => {
                    std::thread::sleep(RETRY_STEP * fruitless)
                }
                Err(failure) => return Err(failure),
            }
        }
        bar.finish_and_clear();
        let whole = remote.size.is_none_or(|size| length(&file).is_ok_and(|length| length == size));
        if !whole || (remote.etag.len() == 64 && sha256(&file).map_err(Failure::Disk)? != remote.etag) {
            _ = std::fs::remove_file(partial);
            return Err(transfer("what arrived doesn't match its checksum or size"));
        }
        file.sync_all().map_err(Failure::Disk)
    }

    fn append(&self, remote: &RemoteFile, from: u64, file: &mut File, bar: &ProgressBar) -> Result<(), Failure> {
        let request = self.authorised(self.agent.get(&remote.url));
        let reply = checked(if from > 0 { request.header("range", format!("bytes={from}-")) } else { request }.call())?;
        let from = if reply.status() == 206 { from } else { 0 };
        file.set_len(from).map_err(Failure::Disk)?;
        bar.set_position(from);
        pour(reply, u64::MAX, &mut |piece| file.write_all(piece).map(|()| bar.inc(piece.len() as u64)))
    }

    /// Gives `sink` a part of the file that a model, a commit and a name lead to. Returns the whole file's size.
    pub fn range(&self, [id, commit, name]: [&str; 3], start: u64, bytes: u64, sink: Sink) -> Result<u64, Failure> {
        let (url, end) = (format!("{}/{id}/resolve/{commit}/{name}", self.endpoint), start.saturating_add(bytes));
        let (mut reached, mut fruitless, mut size) = (start, 0, 0);
        while reached < end {
            let (from, wanted) = (reached, format!("{reached}-{}", end - 1));
            let attempt = || {
                let reply =
                    checked(self.authorised(self.agent.get(&url)).header("range", format!("bytes={wanted}")).call())?;
                let given = reply.headers().get("content-range").and_then(|value| value.to_str().ok());
                let total = given.and_then(|given| given.strip_prefix(&format!("bytes {wanted}/"))?.parse().ok());
                size = total
                    .filter(|_| reply.status() == 206)
                    .ok_or(transfer("the reply is not the range that was asked for"))?;
                pour(reply, end - from, &mut |piece| sink(piece).map(|()| reached += piece.len() as u64))
            };
            let outcome = { attempt }();
            if let Err(Failure::Limited(seconds)) = outcome {
                tracing::warn!("the hub limits requests, so waiting {seconds} s; it allows more with HF_TOKEN");
                // The sink may call it off meanwhile.
                (0..seconds)
                    .try_for_each(|_| sink(&[]).map(|()| std::thread::sleep(Duration::from_secs(1))))
                    .map_err(Failure::Disk)?;
            }
            fruitless = if reached > from { 0 } else { fruitless + 1 };
            match outcome {
                Ok(()) | Err(Failure::Transfer(_) | Failure::Limited(_)) if fruitless < FRUITLESS_ATTEMPTS => {
                    std::thread::sleep(RETRY_STEP * fruitless)
                }
                outcome => outcome.and(Err(transfer("the reply is empty")))?,
            }
        }
        Ok(size)
    }

    fn authorised<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        // Sizes and ranges must count the file's own bytes.
        let request = request.header("accept-encoding", "identity");
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }
}

type Reply = ureq::http::Response<ureq::Body>;

/// Gives `sink` at most `limit` bytes of the body.
fn pour(reply: Reply, limit: u64, sink: Sink) -> Result<(), Failure> {
    let (mut body, mut buffer) = (reply.into_body().into_reader().take(limit), vec![0; BUFFER_BYTES]);
    loop {
        match body.read(&mut buffer).map_err(transfer)? {
            0 => return Ok(()),
            count => sink(&buffer[..count]).map_err(Failure::Disk)?,
        }
    }
}

fn checked(reply: Result<Reply, ureq::Error>) -> Result<Reply, Failure> {
    let reply = reply.map_err(transfer)?;
    match reply.status().as_u16() {
        ..=399 => Ok(reply),
        404 => Err(Failure::NotFound),
        status @ (401 | 403) => Err(Failure::Denied(status)),
        429 => {
            let header = |name: &str| reply.headers().get(name)?.to_str().ok();
            let reset =
                header("ratelimit").and_then(|limit| limit.split(';').find_map(|part| part.trim().strip_prefix("t=")));
            let seconds = reset.or(header("retry-after")).and_then(|seconds| seconds.parse::<u64>().ok());
            Err(Failure::Limited(seconds.unwrap_or(60).min(LIMIT_WINDOW_SECONDS) + 1))
        }
        status => Err(transfer(format!("status {status}"))),
    }
}

fn sha256(file: &File) -> io::Result<String> {
    Ok(HEXLOWER.encode(&digest_of(|sink| read_range(file, 0, file.metadata()?.len(), sink))?))
}

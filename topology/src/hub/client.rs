//! The hub's plain HTTP interface: a file's description, its bytes, resumed and verified, and ranges of them.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use data_encoding::HEXLOWER;
use indicatif::ProgressBar;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::Agent;
use ureq::http::{Method, Request};

use super::Settings;
use super::progress::download_bar;
use super::retry::{Backoff, Failure};
use super::settings::HUB;
use crate::Sink;
use crate::http::{http_client, is_loopback};
use crate::reading::{digest_of, read_range};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

/// A transfer is restarted from where it got to after this long, which bounds the wait on one that has stalled.
const TRANSFER_TURN: Duration = Duration::from_secs(120);

const LIMIT_WINDOW_SECONDS: u32 = 300;
const MAX_REDIRECTS: usize = 10;
const BUFFER_BYTES: usize = 1 << 18;

/// What is escaped in one segment of a path.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

type Reply = ureq::http::Response<ureq::Body>;

pub struct RemoteFile {
    pub commit: String,
    /// The SHA-256 of a large file, or the git hash of a small one.
    pub etag: String,
    size: Option<u64>,
    url: String,
}

pub struct Client {
    /// A redirect may lead to loopback or away from it, so each URL is given its own agent.
    direct: Agent,
    proxied: Agent,
    endpoint: String,
    token: Option<String>,
    second: Duration,
    has_had_reply: AtomicBool,
}

impl Client {
    pub fn new(settings: &Settings) -> Self {
        let agent = |url: &str| {
            let config = http_client(url)
                .max_redirects(0)
                .timeout_connect(Some(CONNECT_TIMEOUT))
                .timeout_recv_response(Some(TRANSFER_TURN))
                .timeout_recv_body(Some(TRANSFER_TURN));
            config.build().into()
        };
        Self {
            direct: agent("http://localhost"),
            proxied: agent(HUB),
            endpoint: settings.endpoint.clone(),
            token: settings.token.clone(),
            second: settings.second,
            has_had_reply: AtomicBool::new(false),
        }
    }

    /// Repeats `attempt` while it fails in a way that may pass.
    pub fn retry<T>(&self, attempt: impl Fn() -> Result<T, Failure>) -> Result<T, Failure> {
        let mut backoff = Backoff::new(self.second);
        loop {
            match attempt() {
                Err(failure) => backoff.wait(failure, false, &mut |_| Ok(()))?,
                done => return done,
            }
        }
    }

    /// Makes one attempt.
    pub fn describe(&self, id: &str, revision: &str, name: &str) -> Result<RemoteFile, Failure> {
        let url = self.file_url(id, revision, name);
        let reply = self.send(Method::HEAD, &url, None)?;
        let header = |name| header(&reply, name);
        let etag = header("x-linked-etag").or(header("etag")).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let size = header("x-linked-size").or(header("content-length").filter(|_| reply.status().is_success()));
        match (header("x-repo-commit"), etag) {
            (Some(commit), Some(etag)) if super::is_name(commit) && super::is_name(etag) => Ok(RemoteFile {
                commit: commit.into(),
                etag: etag.into(),
                size: size.and_then(|size| size.parse().ok()),
                url,
            }),
            _ => Err(Failure::Invalid("the reply names no commit and version, so it is not from a hub".into())),
        }
    }

    /// The commit of a revision, and the names of its files. Makes one attempt.
    pub fn list(&self, id: &str, revision: &str) -> Result<(String, Vec<String>), Failure> {
        let url = format!("{}/api/models/{id}/revision/{}", self.endpoint, utf8_percent_encode(revision, RESERVED));
        let about: serde_json::Value = self.send(Method::GET, &url, None)?.body_mut().read_json().map_err(transfer)?;
        let commit = about["sha"].as_str().filter(|commit| super::is_name(commit));
        let commit = commit.ok_or(Failure::Invalid("the reply names no commit, so it is not from a hub".into()))?;
        let names = about["siblings"].as_array().into_iter().flatten().filter_map(|file| file["rfilename"].as_str());
        Ok((commit.into(), names.filter(|name| name.split('/').all(super::is_name)).map(String::from).collect()))
    }

    /// Completes the file at `partial`. What has arrived stays there for the next try, unless it proves wrong.
    pub fn download(&self, remote: &RemoteFile, name: &str, partial: &Path) -> Result<(), Failure> {
        let mut file = File::options().create(true).read(true).append(true).open(partial).map_err(Failure::Disk)?;
        let length = |file: &File| file.metadata().map(|metadata| metadata.len()).map_err(Failure::Disk);
        let bar = download_bar(name, remote.size.unwrap_or(0));
        let mut backoff = Backoff::new(self.second);
        let mut furthest = length(&file)?;
        while remote.size.is_none_or(|size| furthest < size) {
            let failure = match self.append(remote, length(&file)?, &mut file, &bar) {
                Ok(()) if remote.size <= Some(length(&file)?) => break,
                Ok(()) => transfer("the reply ends early"),
                Err(failure) => failure,
            };
            backoff.wait(failure, length(&file)? > furthest, &mut |_| Ok(()))?;
            furthest = furthest.max(length(&file)?);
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
        let reply = self.send(Method::GET, &remote.url, (from > 0).then(|| format!("{from}-")).as_deref())?;
        let is_part = reply.status() == 206;
        // A gateway's error page with status 200 must not replace what has arrived.
        let is_file = match is_part {
            true => header(&reply, "content-range").is_some_and(|range| range.starts_with(&format!("bytes {from}-"))),
            false => remote.size.zip(reply.body().content_length()).is_none_or(|(size, length)| size == length),
        };
        if !is_file {
            return Err(transfer("the reply is not the file that was asked for"));
        }
        let from = if is_part { from } else { 0 };
        file.set_len(from).map_err(Failure::Disk)?;
        bar.set_position(from);
        pour(reply, u64::MAX, &mut |piece| file.write_all(piece).map(|()| bar.inc(piece.len() as u64)))
    }

    /// Gives `sink` a part of the file that a model, a commit and a name lead to. Returns the whole file's size.
    pub fn range(&self, [id, commit, name]: [&str; 3], start: u64, bytes: u64, sink: Sink) -> Result<u64, Failure> {
        let url = self.file_url(id, commit, name);
        let end = start.saturating_add(bytes);
        let mut reached = start;
        let mut backoff = Backoff::new(self.second);
        let mut size = 0;
        while reached < end {
            let from = reached;
            let wanted = format!("{reached}-{}", end - 1);
            let outcome = self.send(Method::GET, &url, Some(&wanted)).and_then(|reply| {
                if reply.status() != 206 {
                    return Err(Failure::NoRanges);
                }
                let given = header(&reply, "content-range");
                let total = given.and_then(|given| given.strip_prefix(&format!("bytes {wanted}/"))?.parse().ok());
                size = total.ok_or(Failure::Invalid("the reply is not the range that was asked for".into()))?;
                pour(reply, end - from, &mut |piece| sink(piece).map(|()| reached += piece.len() as u64))
            });
            match outcome {
                Ok(()) if reached == end => {}
                Ok(()) => backoff.wait(transfer("the reply ends early"), reached > from, sink)?,
                Err(failure) => backoff.wait(failure, reached > from, sink)?,
            }
        }
        Ok(size)
    }

    fn file_url(&self, id: &str, revision: &str, name: &str) -> String {
        let path = [revision].into_iter().chain(name.split('/'));
        let path: Vec<_> = path.map(|segment| utf8_percent_encode(segment, RESERVED).to_string()).collect();
        format!("{}/{id}/resolve/{}", self.endpoint, path.join("/"))
    }

    /// Follows redirects. The token goes to the hub alone, and never to its storage.
    fn send(&self, method: Method, url: &str, range: Option<&str>) -> Result<Reply, Failure> {
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            // Sizes and ranges must count the file's own bytes.
            let mut request = Request::builder().method(&method).uri(&url).header("accept-encoding", "identity");
            if let Some(range) = range {
                request = request.header("range", format!("bytes={range}"));
            }
            if let Some(token) = self.token.as_ref().filter(|_| [origin(&self.endpoint), HUB].contains(&origin(&url))) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            let request = request.body(()).map_err(|error| Failure::Invalid(error.to_string()))?;
            let agent = if is_loopback(&url) { &self.direct } else { &self.proxied };
            let reply = agent.run(request).map_err(|error| match self.has_had_reply.load(Relaxed) {
                true => transfer(error),
                false => Failure::Unreachable(error.to_string()),
            })?;
            self.has_had_reply.store(true, Relaxed);
            // A redirect to storage describes the file itself.
            let describes = method == Method::HEAD && header(&reply, "x-linked-etag").is_some();
            match header(&reply, "location").filter(|_| reply.status().is_redirection() && !describes) {
                Some(location) => url = resolve(&url, location),
                None => return checked(reply),
            }
        }
        Err(Failure::Invalid("too many redirects".into()))
    }
}

fn transfer(reason: impl ToString) -> Failure {
    Failure::Transfer(reason.to_string())
}

fn header<'a>(reply: &'a Reply, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}

/// The scheme, host and port.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(end, _)| &url[..end])
}

/// Where a redirect from `url` leads.
fn resolve(url: &str, location: &str) -> String {
    let path = url.split('?').next().unwrap_or(url);
    let kept = match () {
        () if location.starts_with("http://") || location.starts_with("https://") => 0,
        () if location.starts_with("//") => url.find("//").unwrap_or(0),
        () if location.starts_with('/') => origin(url).len(),
        () => path.rfind('/').map_or(0, |slash| slash + 1),
    };
    format!("{}{location}", &url[..kept])
}

/// Gives `sink` at most `limit` bytes of the body.
fn pour(reply: Reply, limit: u64, sink: Sink) -> Result<(), Failure> {
    let mut body = reply.into_body().into_reader().take(limit);
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        match body.read(&mut buffer).map_err(transfer)? {
            0 => return Ok(()),
            count => sink(&buffer[..count]).map_err(Failure::Disk)?,
        }
    }
}

fn checked(reply: Reply) -> Result<Reply, Failure> {
    let header = |name| header(&reply, name);
    match reply.status().as_u16() {
        ..=399 => Ok(reply),
        404 => Err(Failure::NotFound { is_certain: header("x-error-code") == Some("EntryNotFound") }),
        status @ (401 | 403) => Err(Failure::Denied(status)),
        status @ (408 | 429 | 500..) => {
            // Every reply has this header, but only a refusal for the rate has to wait until the window ends.
            let limit = header("ratelimit").filter(|_| status == 429);
            let reset = limit.and_then(|limit| limit.split(';').find_map(|part| part.trim().strip_prefix("t=")));
            let seconds = reset.or(header("retry-after")).and_then(|seconds| seconds.parse::<u32>().ok());
            Err(Failure::Busy(status, seconds.map(|seconds| seconds.min(LIMIT_WINDOW_SECONDS) + 1)))
        }
        status => Err(Failure::Invalid(format!("status {status}"))),
    }
}

fn sha256(file: &File) -> io::Result<String> {
    Ok(HEXLOWER.encode(&digest_of(|sink| read_range(file, 0, file.metadata()?.len(), sink))?))
}

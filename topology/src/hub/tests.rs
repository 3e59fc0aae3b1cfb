//! The hub client against a small imitation of the hub.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use super::*;

const BODY: &str = "hello world";
const SHA256: &str = "b94d27b9934d3e08a52e52d7da7dabfac484efe37a5380ee9088f7ace2efcde9";

/// Answers each request's head, lower-cased, with `reply`. Returns its URL and the heads that it has seen.
pub fn server<R: AsRef<[u8]>>(reply: impl Fn(&str) -> R + Send + 'static) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let head = lines.collect::<Vec<_>>().join("\n").to_lowercase();
            log.lock().unwrap().push(head.clone());
            let reply = reply(&head);
            let (status, rest) =
                reply.as_ref().split_at(reply.as_ref().iter().position(|&byte| byte == b'\r').unwrap());
            _ = stream.write_all(&[b"HTTP/1.1 ", status, b"\r\nconnection: close", rest].concat());
        }
    });
    (url, seen)
}

/// Redirects large files to storage under another host name, as the hub does. Storage drops a first transfer midway.
fn hub(body: &'static str) -> (String, Arc<Mutex<Vec<String>>>) {
    let (storage, _) = server(move |head| match head {
        _ if head.contains("authorization") => "400 Leaked\r\n\r\n".to_owned(),
        _ if head.contains("range: bytes=5-") => {
            format!("206 Part\r\ncontent-range: bytes 5-10/11\r\ncontent-length: 6\r\n\r\n{}", &body[5..])
        }
        _ => format!("200 OK\r\ncontent-length: 11\r\n\r\n{}", &body[..5]),
    });
    let storage = storage.replace("127.0.0.1", "localhost");
    server(move |head| match head {
        _ if !head.contains("authorization: bearer secret") => "401 No\r\ncontent-length: 0\r\n\r\n".to_owned(),
        _ if head.contains("/config.json") => {
            "307 Moved\r\nlocation: /api/small\r\ncontent-length: 0\r\n\r\n".to_owned()
        }
        _ if head.contains("/api/small") => {
            let body = if head.starts_with("get") { "{}" } else { "" };
            format!("200 OK\r\nx-repo-commit: c0ffee\r\netag: W/\"abc\"\r\ncontent-length: 2\r\n\r\n{body}")
        }
        _ if head.contains("/o/m/resolve/c0ffee/weights") => format!(
            "302 Found\r\nlocation: {storage}/blob\r\nx-repo-commit: c0ffee\r\nx-linked-etag: \"{SHA256}\"\r\n\
             x-linked-size: 11\r\ncontent-length: 0\r\n\r\n"
        ),
        _ => "404 No\r\nx-error-code: EntryNotFound\r\ncontent-length: 0\r\n\r\n".to_owned(),
    })
}

pub fn settings(home: &Path, variables: &[(&str, &str)]) -> Settings {
    let settings = Settings::from_variables(|name| match name {
        "HF_HOME" | "BATON_CACHE" => Some(home.display().to_string()),
        _ => variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string()),
    });
    Settings { second: std::time::Duration::from_millis(1), ..settings }
}

#[test]
fn downloads_resume_fill_the_standard_cache_and_serve_offline() {
    let home = tempfile::tempdir().unwrap();
    let (url, seen) = hub(BODY);
    let online = settings(home.path(), &[("HF_ENDPOINT", &url), ("HF_TOKEN", "secret")]);
    let repository = Repository::latest(online, "o/m", "main").unwrap();
    assert_eq!(fs::read_to_string(repository.file("config.json").unwrap().unwrap()).unwrap(), "{}");
    assert_eq!(fs::read_to_string(repository.file("weights").unwrap().unwrap()).unwrap(), BODY);
    assert_eq!(repository.file("absent").unwrap(), None);

    let folder = home.path().join("hub/models--o--m");
    assert_eq!(fs::read_to_string(folder.join("refs/main")).unwrap(), "c0ffee");
    assert_eq!(fs::read_link(folder.join("snapshots/c0ffee/weights")).unwrap(), Path::new("../../blobs").join(SHA256));

    let requests = seen.lock().unwrap().len();
    assert_eq!(repository.file("absent").unwrap(), None);
    let offline = settings(home.path(), &[("HF_ENDPOINT", &url), ("HF_HUB_OFFLINE", "1")]);
    assert!(Repository::latest(offline.clone(), "o/m", "main").unwrap().file("weights").unwrap().is_some());
    assert!(Repository::latest(offline, "o/other", "main").err().unwrap().to_string().contains("HF_HUB_OFFLINE"));
    assert_eq!(seen.lock().unwrap().len(), requests);

    let (broken, _) = server(|_| "503 Down\r\ncontent-length: 0\r\n\r\n".to_owned());
    let repository = Repository::latest(settings(home.path(), &[("HF_ENDPOINT", &broken)]), "o/m", "main").unwrap();
    assert!(repository.file("weights").unwrap().is_some());
}

#[test]
fn wrong_bytes_never_enter_the_cache() {
    let home = tempfile::tempdir().unwrap();
    let (url, _) = hub("hello w0rld");
    fs::write(home.path().join("token"), "secret\n").unwrap();
    let repository = Repository::latest(settings(home.path(), &[("HF_ENDPOINT", &url)]), "o/m", "main").unwrap();
    assert!(repository.file("weights").unwrap_err().to_string().contains("checksum"));
    assert_eq!(fs::read_dir(home.path().join("hub/models--o--m/blobs")).unwrap().count(), 0);
}

#[test]
fn a_refusal_points_to_the_token() {
    let home = tempfile::tempdir().unwrap();
    let (url, _) = hub(BODY);
    let refusal = Repository::latest(settings(home.path(), &[("HF_ENDPOINT", &url)]), "o/m", "main").err().unwrap();
    assert!(refusal.to_string().contains("HF_TOKEN"), "{refusal}");
}

#[test]
fn a_range_waits_out_the_hubs_rate_limit() {
    let home = tempfile::tempdir().unwrap();
    let is_first = std::sync::atomic::AtomicBool::new(true);
    let (url, _) = server(move |_| match is_first.swap(false, std::sync::atomic::Ordering::Relaxed) {
        true => "429 Slow\r\nratelimit: \"resolvers\";r=0;t=1\r\n\r\n",
        false => "206 Part\r\ncontent-range: bytes 0-1/9\r\n\r\nhi",
    });
    let repository = Repository::at(settings(home.path(), &[("HF_ENDPOINT", &url)]), "o/m", "c0ffee").unwrap();
    let mut pieces = Vec::new();
    let mut sink = |piece: &[u8]| {
        pieces.push(piece.to_vec());
        Ok(())
    };
    assert_eq!(repository.range("weights", 0, 2, &mut sink).unwrap(), Some(9));
    assert_eq!(pieces, [&b""[..], b"", b"hi"]);
}

/// Gives each of `failures` once, and then redirects to `next` by its absolute address.
fn flaky(failures: &'static [&str], next: String) -> (String, Arc<Mutex<Vec<String>>>) {
    let failures = Mutex::new(failures.iter());
    server(move |head| match failures.lock().unwrap().next() {
        Some(failure) => format!("{failure}\r\ncontent-length: 0\r\n\r\n"),
        None => {
            format!("308 Moved\r\nlocation: {next}{}\r\ncontent-length: 0\r\n\r\n", head.split(' ').nth(1).unwrap())
        }
    })
}

#[test]
fn passing_errors_are_waited_out_and_a_mirrors_redirects_are_followed_without_the_token() {
    let home = tempfile::tempdir().unwrap();
    let (origin, seen) = server(|head| {
        let body = if head.starts_with("get") { "{}" } else { "" };
        format!("200 OK\r\nx-repo-commit: c0ffee\r\netag: abc\r\ncontent-length: 2\r\n\r\n{body}")
    });
    let failures = &["429 Slow\r\nretry-after: 2", "500 Oops", "502 Bad", "503 Down", "504 Late"];
    let mirror = |url: String| settings(home.path(), &[("HF_ENDPOINT", &url), ("HF_TOKEN", "secret")]);
    assert_eq!(
        Repository::latest(mirror(flaky(failures, origin.clone()).0), "o/m", "main").unwrap().commit(),
        "c0ffee"
    );
    let repository = Repository::at(mirror(flaky(failures, origin.clone()).0), "o/m", "c0ffee").unwrap();
    assert_eq!(fs::read_to_string(repository.file("config.json").unwrap().unwrap()).unwrap(), "{}");
    assert!(seen.lock().unwrap().iter().all(|head| !head.contains("secret")));

    let (lasting, asked) = flaky(&["503 Down"; 9], origin.clone());
    let refusal = Repository::latest(mirror(lasting), "o/other", "main").err().unwrap().to_string();
    assert!(refusal.contains("503") && asked.lock().unwrap().len() == 6, "{refusal}");

    // A 404 from something in between is not remembered.
    let repository = Repository::at(mirror(flaky(&["404 No"], origin).0), "o/m", "c0ffee").unwrap();
    assert_eq!([(); 2].map(|()| repository.has("tokenizer.json").unwrap()), [false, true]);
}

#[test]
fn a_passing_error_does_not_make_a_half_filled_cache_stand_for_the_model() {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join("hub/models--o--m");
    for (name, text) in [("refs/main", "c0ffee"), ("snapshots/c0ffee/model.safetensors", "")] {
        fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
        fs::write(folder.join(name), text).unwrap();
    }
    let (origin, _) = server(|_| "200 OK\r\nx-repo-commit: c0ffee\r\netag: abc\r\ncontent-length: 0\r\n\r\n");
    let is_down = || {
        let url = flaky(&["503 Down"], origin.clone()).0;
        Repository::latest(settings(home.path(), &[("HF_ENDPOINT", &url)]), "o/m", "main").unwrap().is_down()
    };
    assert!(!is_down());
    DECIDING_FILES.iter().for_each(|name| fs::write(folder.join("snapshots/c0ffee").join(name), "").unwrap());
    assert!(is_down());
}

#[test]
fn only_a_server_without_ranges_calls_for_a_whole_download() {
    let home = tempfile::tempdir().unwrap();
    let failure = |reply: &'static str| {
        let settings = settings(home.path(), &[("HF_ENDPOINT", &server(move |_| reply).0)]);
        Repository::at(settings, "o/m", "c0ffee").unwrap().header("model.safetensors").err().unwrap()
    };
    assert!(matches!(failure("200 OK\r\n\r\nall of it"), Error::NoRanges(_)));
    assert!(matches!(failure("503 Down\r\n\r\n"), Error::Hub(_)));
}

#[test]
fn an_error_page_does_not_cost_what_has_arrived() {
    let home = tempfile::tempdir().unwrap();
    let gets = Mutex::new(0);
    let (url, _) = server(move |head| {
        let mut gets = gets.lock().unwrap();
        *gets += usize::from(head.starts_with("get"));
        match *gets {
            0 => format!("200 OK\r\nx-repo-commit: c0ffee\r\netag: {SHA256}\r\ncontent-length: 11\r\n\r\n"),
            1 => "200 OK\r\ncontent-length: 11\r\n\r\nhello".into(),
            2 => "200 OK\r\ncontent-length: 4\r\n\r\noops".into(),
            3 => "503 Down\r\n\r\n".into(),
            _ => "206 Part\r\ncontent-range: bytes 5-10/11\r\n\r\n world".into(),
        }
    });
    let repository = Repository::at(settings(home.path(), &[("HF_ENDPOINT", &url)]), "o/m", "c0ffee").unwrap();
    assert_eq!(fs::read_to_string(repository.file("weights").unwrap().unwrap()).unwrap(), BODY);
}

#[test]
fn ids_cannot_leave_the_cache() {
    assert!(is_id("gpt2") && is_id("Qwen/Qwen2.5-0.5B"));
    assert!(!["", "../x", "a/..", "/a", "a/b/c", "a/b?c", "./a"].into_iter().any(is_id));
}

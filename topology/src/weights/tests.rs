//! A stage's store against a real checkpoint, with suppliers that count and fail.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use baton_wire::{Manifest, ModelSource};

use super::*;
use crate::ModelFiles;
use crate::hub::tests::{server, settings};
use crate::reading::digest_of;
use baton_model::{Drafting, ModelSpec};

fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/tiny/mistral")
}

/// Supplies `budget` bytes, then fails in mid-tensor.
struct Coordinator {
    checkpoint: Checkpoint,
    config: ModelSpec,
    budget: AtomicU64,
    /// Otherwise it gives no digests, as when they are on the hub.
    has_files: bool,
}

impl Coordinator {
    fn new() -> Self {
        let files = ModelFiles::find(fixture().to_str().unwrap()).unwrap();
        let config = ModelSpec::parse(&files.text("config.json").unwrap()).unwrap();
        Self {
            checkpoint: Checkpoint::open(files, false).unwrap(),
            config,
            budget: AtomicU64::new(u64::MAX),
            has_files: true,
        }
    }

    /// One layer's, as if the model were at `folder`.
    fn manifest(&self, layer: usize, folder: &Path) -> Manifest {
        let model = ModelSource::Folder(folder.display().to_string());
        Manifest { model, ..self.checkpoint.manifest(&self.config, &(layer..layer + 1), Drafting::None) }
    }

    /// The bytes that it supplied, once the store's are found equal to its own.
    fn supplies(&self, store: &Store, manifest: &Manifest, budget: u64) -> Result<u64, Error> {
        self.budget.store(budget, Relaxed);
        let weights = store.gather(manifest, Need::All, self, &|_| true)?;
        for entry in &manifest.tensors {
            let shape: Vec<_> = entry.shape.iter().map(|&size| size as usize).collect();
            let mut bytes = vec![0; entry.bytes as usize];
            weights.find(&entry.name)?.unwrap().shaped(&shape)?.read_rows(0, &mut bytes).unwrap();
            assert_eq!(digest_of(|sink| sink(&bytes)).ok(), self.checkpoint.digest(&entry.name)?);
        }
        Ok(budget - self.budget.load(Relaxed))
    }
}

impl Supplier for Coordinator {
    fn read(&self, file: u32, start: u64, bytes: u64, sink: Sink) -> Result<(), Error> {
        self.checkpoint.read(file, start, bytes, &mut |piece| {
            let left = self
                .budget
                .fetch_update(Relaxed, Relaxed, |left| Some(left.saturating_sub(piece.len() as u64)))
                .unwrap();
            sink(&piece[..piece.len().min(left as usize)])?;
            if left < piece.len() as u64 { Err(std::io::Error::other("cut off")) } else { Ok(()) }
        })
    }

    fn digest(&self, tensor: &str) -> Result<Option<Vec<u8>>, Error> {
        Ok(self.checkpoint.digest(tensor)?.filter(|_| self.has_files))
    }
}

fn size(manifest: &Manifest) -> u64 {
    manifest.tensors.iter().map(|entry| entry.bytes).sum()
}

fn used(root: &Path) -> u64 {
    fs::read_dir(root.join("weights-1")).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum()
}

#[test]
fn a_fetch_that_is_cut_off_resumes_and_damage_is_fetched_again() {
    let coordinator = Coordinator::new();
    let root = tempfile::tempdir().unwrap();
    let store = Store::new(root.path(), 1 << 30);
    let manifest = coordinator.manifest(0, &root.path().join("absent"));
    assert!(manifest.tensors.iter().all(|entry| entry.name.contains("layers.0.") || entry.name.contains("embed")));
    assert!(coordinator.supplies(&store, &manifest, 10_001).is_err());
    assert_eq!(coordinator.supplies(&store, &manifest, u64::MAX).unwrap(), size(&manifest) - 10_001);
    assert_eq!((coordinator.supplies(&store, &manifest, u64::MAX).unwrap(), used(root.path())), (0, size(&manifest)));

    let file = fs::read_dir(root.path().join("weights-1")).unwrap().next().unwrap().unwrap();
    let bytes = file.metadata().unwrap().len();
    fs::write(file.path(), "x").unwrap();
    assert_eq!(coordinator.supplies(&store, &manifest, u64::MAX).unwrap(), bytes);
}

/// Changes one bit of the largest file whose name ends so, and returns its size.
fn damage(root: &Path, ending: &str) -> u64 {
    let files = fs::read_dir(root.join("weights-1")).unwrap().map(|file| file.unwrap().path());
    let files = files.filter(|path| path.to_str().unwrap().ends_with(ending));
    let path = files.max_by_key(|path| fs::metadata(path).unwrap().len()).unwrap();
    let mut bytes = fs::read(&path).unwrap();
    bytes[9] ^= 1;
    // Some kernels stamp files by a coarse clock.
    std::thread::sleep(std::time::Duration::from_millis(20));
    fs::write(&path, &bytes).map(|()| bytes.len() as u64).unwrap()
}

#[test]
fn a_changed_bit_is_found_in_whole_and_partial_files_with_no_help_from_the_coordinator() {
    let coordinator = Coordinator { has_files: false, ..Coordinator::new() };
    let root = tempfile::tempdir().unwrap();
    let store = Store::new(root.path(), 1 << 30);
    let manifest = coordinator.manifest(0, &root.path().join("absent"));
    assert!(coordinator.supplies(&store, &manifest, 10_001).is_err());
    let lost = damage(root.path(), ".part");
    assert_eq!(coordinator.supplies(&store, &manifest, u64::MAX).unwrap(), size(&manifest) - 10_001 + lost);
    for store in [&store, &Store::new(root.path(), 1 << 30)] {
        let bytes = damage(root.path(), "");
        assert_eq!(coordinator.supplies(store, &manifest, u64::MAX).unwrap(), bytes);
    }

    // Damage that comes to light only as a tensor loads fails that load, and the next one has it again.
    coordinator.supplies(&store, &manifest, 0).unwrap();
    let weights = store.gather(&manifest, Need::All, &coordinator, &|_| true).unwrap();
    let bytes = damage(root.path(), "");
    assert!(weights.find("model.embed_tokens.weight").err().unwrap().to_string().contains("damaged"));
    assert_eq!(coordinator.supplies(&store, &manifest, u64::MAX).unwrap(), bytes);
}

#[test]
fn a_cache_without_checksums_is_kept_and_compared_with_the_coordinators_files() {
    for has_files in [true, false] {
        let coordinator = Coordinator { has_files, ..Coordinator::new() };
        let root = tempfile::tempdir().unwrap();
        let model = ModelSource::Hub { id: "o/m".into(), commit: "c0ffee".into() };
        let manifest = Manifest { model, ..coordinator.manifest(0, root.path()) };
        // Such a cache has bare tensors, named for their commit.
        fs::create_dir(root.path().join("weights-1")).unwrap();
        for entry in &manifest.tensors {
            let name = &manifest.files[entry.file as usize].name;
            let cache = cache::Cache::new(root.path(), 0);
            let bytes = &fs::read(fixture().join(name)).unwrap()[entry.start as usize..][..entry.bytes as usize];
            fs::write(cache.path(&["o/m", name, "c0ffee", &entry.name]), bytes).unwrap();
        }
        let store = || Store::with_hub(root.path(), 1 << 30, settings(root.path(), &[("HF_HUB_OFFLINE", "1")]));
        let damaged = if has_files { damage(root.path(), "") } else { 0 };
        assert_eq!(
            (coordinator.supplies(&store(), &manifest, u64::MAX).unwrap(), used(root.path())),
            (damaged, size(&manifest))
        );
        let damaged = damage(root.path(), "");
        assert_eq!(coordinator.supplies(&store(), &manifest, u64::MAX).unwrap(), damaged);
    }
}

#[test]
fn stages_that_share_a_cache_fill_it_together() {
    let root = tempfile::tempdir().unwrap();
    let fill = || {
        let coordinator = Coordinator::new();
        let manifest = coordinator.manifest(0, &root.path().join("absent"));
        coordinator.supplies(&Store::new(root.path(), 1 << 30), &manifest, u64::MAX).map(|_| size(&manifest)).unwrap()
    };
    let sizes = std::thread::scope(|scope| [(); 6].map(|()| scope.spawn(fill)).map(|thread| thread.join().unwrap()));
    assert_eq!(sizes, [used(root.path()); 6]);
}

#[test]
fn a_gguf_tensor_that_would_be_passed_over_is_refused() {
    let path = fixture().join("../../gguf/llama.gguf");
    let mut checkpoint = Checkpoint::open(ModelFiles::find(path.to_str().unwrap()).unwrap(), false).unwrap();
    let config = ModelSpec::parse(&checkpoint.files().config_text().unwrap()).unwrap();
    for name in ["blk.1.ffn_down.scale", "output.scale", "blk.0.attn_output.bias", "cls.output.weight"] {
        let like = checkpoint.tensors["output_norm.weight"].clone();
        checkpoint
            .tensors
            .insert(name.into(), baton_wire::TensorEntry { name: name.into(), stored_name: name.into(), ..like });
        assert!(checkpoint.check(&config, Drafting::None).unwrap_err().to_string().contains(name));
        checkpoint.tensors.remove(name);
    }
}

/// It has the fixture at every commit, and breaks off each transfer after `most` bytes. Returns what [`server`] does.
fn hub(most: usize) -> (String, std::sync::Arc<std::sync::Mutex<Vec<String>>>) {
    server(move |head| {
        let (commit, name) =
            head.split(' ').nth(1).unwrap().strip_prefix("/o/m/resolve/").unwrap().split_once('/').unwrap();
        let Ok(file) = fs::read(fixture().join(name)) else { return b"404 No\r\n\r\n".to_vec() };
        let Some((first, last)) = head.lines().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'))
        else {
            let about = format!(
                "200 OK\r\nx-repo-commit: {commit}\r\netag: of-{name}\r\ncontent-length: {}\r\n\r\n",
                file.len()
            );
            return [about.as_bytes(), if head.starts_with("get") { &file } else { &[] }].concat();
        };
        let [first, last] = [first, last].map(|number| number.parse::<usize>().unwrap());
        let head = format!(
            "206 Part\r\ncontent-range: bytes {first}-{last}/{}\r\ncontent-length: {}\r\n\r\n",
            file.len(),
            last + 1 - first
        );
        [head.as_bytes(), &file[first..=last.min(first + most - 1)]].concat()
    })
}

#[test]
fn neighbours_take_one_request_and_a_commit_that_leaves_the_weights_alone_takes_none() {
    let coordinator = Coordinator::new();
    let home = tempfile::tempdir().unwrap();
    let (url, seen) = hub(1 << 30);
    let settings = |folder: &str| settings(&home.path().join(folder), &[("HF_ENDPOINT", &url)]);
    let manifest_at = |commit: &str, folder: &str, download: bool| {
        let files =
            ModelFiles::at(ModelSource::Hub { id: "o/m".into(), commit: commit.into() }, settings(folder)).unwrap();
        let all = 0..coordinator.config.layers.len();
        Checkpoint::open(files, download).unwrap().manifest(&coordinator.config, &all, Drafting::None)
    };
    let requests = |manifest: &Manifest, folder: &str| {
        seen.lock().unwrap().clear();
        coordinator
            .supplies(&Store::with_hub(&home.path().join(folder), 1 << 30, settings(folder)), manifest, 0)
            .unwrap();
        seen.lock().unwrap().len()
    };
    let [first, second] = ["c0ffee", "decade"].map(|commit| manifest_at(commit, "coordinator", false));
    assert_eq!((first.tensors.len(), first.files.len()), (21, 3));
    assert_eq!([&first, &second].map(|manifest| requests(manifest, "stage")), [3, 0]);
    // The same goes for whole files in the hub's own cache.
    manifest_at("c0ffee", "whole", true);
    assert_eq!(requests(&second, "whole"), 0);
}

/// Caches that users have filled must stay readable.
#[test]
fn a_cached_tensor_keeps_its_name() {
    let path = cache::Cache::new(Path::new("/c"), 0).path(&["o/m", "model.safetensors", "c0ffee", "w"]);
    assert_eq!(path, Path::new("/c/weights-1/2d93e8044fe32b65551634cb04cfe4d6"));
}

#[test]
fn the_cache_keeps_to_its_limit() {
    let coordinator = Coordinator::new();
    let root = tempfile::tempdir().unwrap();
    let [first, last] =
        [0, coordinator.config.layers.len() - 1].map(|layer| coordinator.manifest(layer, &root.path().join("absent")));
    let limit = size(&first).max(size(&last));
    for manifest in [&first, &last, &first] {
        assert!(coordinator.supplies(&Store::new(root.path(), limit), manifest, u64::MAX).unwrap() > 0);
        assert!(used(root.path()) <= limit);
    }
    let small = Store::new(root.path(), 9000);
    assert!(coordinator.supplies(&small, &last, u64::MAX).unwrap_err().to_string().contains("--cache-size"));
    // A prefetch leaves alone what was used lately, which another stage may be about to load.
    let before = used(root.path());
    Store::new(root.path(), before + 9000).gather(&last, Need::WhatFits, &coordinator, &|_| true).unwrap();
    assert!((before + 1..=before + 9000).contains(&used(root.path())));
    assert_eq!(coordinator.supplies(&Store::new(root.path(), limit), &first, 0).unwrap(), 0);
}

#[test]
fn a_local_copy_is_used_only_if_every_byte_is_the_same() {
    let coordinator = Coordinator::new();
    let copy = tempfile::tempdir().unwrap();
    fs::read_dir(fixture())
        .unwrap()
        .flatten()
        .for_each(|file| _ = fs::copy(file.path(), copy.path().join(file.file_name())).unwrap());
    let store = Store::new(&copy.path().join("cache"), 0);
    let manifest = coordinator.manifest(1, copy.path());
    assert_eq!(coordinator.supplies(&store, &manifest, 0).unwrap(), 0);

    let entry = manifest.tensors.iter().max_by_key(|entry| entry.bytes).unwrap();
    let path = copy.path().join(&manifest.files[entry.file as usize].name);
    let mut bytes = fs::read(&path).unwrap();
    bytes[(entry.start + entry.bytes / 3) as usize] ^= 1;
    fs::write(copy.path().join("new"), bytes).and_then(|()| fs::rename(copy.path().join("new"), &path)).unwrap();
    let refusal = coordinator.supplies(&store, &manifest, 0).unwrap_err().to_string();
    assert!(refusal.contains(&entry.name) && refusal.contains("not the same"), "{refusal}");
}

#[test]
fn no_byte_leaves_a_file_that_has_changed() {
    let copy = tempfile::tempdir().unwrap();
    fs::copy(fixture().join("../qwen2/model.safetensors"), copy.path().join("model.safetensors")).unwrap();
    let checkpoint = Checkpoint::open(ModelFiles::find(copy.path().to_str().unwrap()).unwrap(), false).unwrap();
    let file = fs::File::options().write(true).open(copy.path().join("model.safetensors")).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    let refusal = checkpoint.read(0, 0, 8, &mut |_| panic!("it was sent")).unwrap_err();
    assert!(refusal.to_string().contains("has changed"), "{refusal}");
}

#[test]
fn the_hub_gives_only_the_ranges_that_are_needed_and_the_coordinator_takes_over_when_it_fails() {
    let coordinator = Coordinator::new();
    let home = tempfile::tempdir().unwrap();
    let (url, seen) = hub(1000);
    let model = ModelSource::Hub { id: "o/m".into(), commit: "c0ffee".into() };
    let manifest = Manifest { model: model.clone(), ..coordinator.manifest(1, home.path()) };
    let hub = |url: &str| settings(home.path(), &[("HF_ENDPOINT", url)]);
    assert_eq!(
        coordinator.supplies(&Store::with_hub(&home.path().join("a"), 1 << 30, hub(&url)), &manifest, 0).unwrap(),
        0
    );
    let requests = || seen.lock().unwrap().len() as u64;
    assert!(requests() <= size(&manifest) / 1000 + 6, "{} requests", requests());

    for (index, reply) in
        ["403 No\r\n\r\n", "200 Ranges ignored\r\ncontent-length: 5\r\n\r\nwrong"].into_iter().enumerate()
    {
        let store =
            Store::with_hub(&home.path().join(index.to_string()), 1 << 30, hub(&server(move |_| reply.to_owned()).0));
        assert_eq!(coordinator.supplies(&store, &manifest, u64::MAX).unwrap(), size(&manifest));
    }

    // A coordinator needs only the headers, and remembers them for when the hub is down.
    for settings in [hub(&url), settings(home.path(), &[("HF_HUB_OFFLINE", "1")])] {
        let remote = Checkpoint::open(ModelFiles::at(model.clone(), settings).unwrap(), false).unwrap();
        assert_eq!(remote.manifest(&coordinator.config, &(1..2), Drafting::None).tensors, manifest.tensors);
    }
    let is_download =
        |head: &String| head.starts_with("get") && head.contains(".safetensors ") && !head.contains("range");
    assert!(!seen.lock().unwrap().iter().any(is_download));
}

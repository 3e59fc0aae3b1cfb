//! A stage's devices and the weights and caches on them, which outlast a plan so that the next one loads only what is lacking.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use baton_kernels::Backend;
use baton_model::ModelSpec;
use baton_topology::Weights;
use baton_wire::{
    AdapterPiece, AdapterSlot, Assignment, BlockKind, Inheritance, ModelSource, Quantization, WeightFile,
};

use crate::blocks::{BlockStore, Caches, Copying, Replanned, ShardBytes};
use crate::model::caches::{self, HeadLayer};
use crate::model::experts::HostCpu;
use crate::model::layer::Layer;
use crate::model::loader::Loader;
use crate::model::mixer::CacheSizes;
use crate::model::tower::Tower;
use crate::{Error, require};

pub(crate) struct Shard<B: Backend> {
    /// First, so that it drops first: the other shards may be waiting for it.
    pub backend: B,
    pub host: HostCpu,
    pub layers: BTreeMap<usize, Layer<B>>,
    /// The embedding and the LM head, by name, on the first shard.
    pub tables: HashMap<String, B::Matrix>,
    /// On the first shard of the first stage.
    pub tower: Option<Tower<B>>,
    /// From the end of a plan until the next has taken its cache over.
    pub last_head: Option<HeadLayer<B>>,
}

pub struct AdapterChanges {
    pub dropped: Vec<AdapterSlot>,
    pub pieces: Vec<(AdapterSlot, AdapterPiece)>,
}

impl<B: Backend> Shard<B> {
    pub fn copy(&mut self, rank: usize, copying: &Copying) -> Result<ShardBytes, Error> {
        let index = copying.layer as usize;
        let head = self.last_head.as_mut().filter(|head| head.index == index).map(HeadLayer::caches);
        let caches = self.layers.get_mut(&index).map(|layer| layer.mixer.caches()).or(head);
        caches::copy(&mut self.backend, caches, rank, copying)
    }

    /// Empties the `dropped` slots, and then takes the `pieces`, which are all for its layers.
    pub fn change_adapters(&mut self, AdapterChanges { dropped, pieces }: &AdapterChanges) -> Result<(), Error> {
        self.retain_adapters(|slot| !dropped.contains(&slot));
        for (slot, piece) in pieces {
            let mut projections = self.layers.get_mut(&(piece.layer as usize)).into_iter().flat_map(Layer::projections);
            projections.try_for_each(|projection| projection.adapt(&mut self.backend, *slot, piece))?;
        }
        Ok(())
    }

    pub fn retain_adapters(&mut self, keeps: impl Fn(AdapterSlot) -> bool) {
        self.layers.values_mut().flat_map(Layer::projections).for_each(|it| it.retain_adapters(&keeps));
    }

    fn keeps(&self, assignment: &Assignment, index: usize) -> bool {
        let uses_host = self.host.of_layer(assignment, index).is_some();
        assignment.layers.contains(&(index as u32))
            && self.layers.get(&index).is_some_and(|it| it.uses_host == uses_host)
    }
}

/// All that determines the weights of a layer.
#[derive(PartialEq)]
pub(crate) struct Identity {
    model: ModelSource,
    files: Vec<WeightFile>,
    config: String,
    quantization: Quantization,
    takes_adapters: bool,
}

fn identity(Assignment { weights, config, quantization, adapter_slots, .. }: &Assignment) -> Identity {
    Identity {
        model: weights.model.clone(),
        files: weights.files.clone(),
        config: config.clone(),
        quantization: *quantization,
        takes_adapters: *adapter_slots > 0,
    }
}

fn assigned_spec(assignment: &Assignment) -> Result<ModelSpec, Error> {
    let spec = ModelSpec::assigned(assignment)?;
    let layers = &assignment.layers;
    require(!layers.is_empty() && layers.end as usize <= spec.layers.len(), "layers that the model doesn't have")?;
    let cuts = [layers.start, layers.end].map(|cut| cut as usize);
    let is_whole = cuts.iter().all(|&cut| cut <= spec.last_start() || cut == spec.layers.len());
    require(is_whole, "layers without the cache that they share").map(|()| spec)
}

/// Those that the stage needs, of the embedding and the LM head.
fn table_names(spec: &ModelSpec, Assignment { layers, weights, .. }: &Assignment) -> [Option<String>; 2] {
    let [embedding, lm_head] = spec.table_names();
    // A terminal stage is given the embedding if it drafts.
    let embeds = layers.start == 0 || weights.tensors.iter().any(|entry| entry.name == embedding);
    [embeds.then_some(embedding), (layers.end as usize == spec.layers.len() && spec.has_decoder()).then_some(lm_head)]
}

pub struct Shards<B: Backend> {
    pub(crate) all: Vec<Shard<B>>,
    pub(crate) identity: Option<Identity>,
}

impl<B: Backend> Shards<B> {
    pub fn new(backends: Vec<B>) -> Self {
        let shard = |backend| Shard {
            backend,
            host: HostCpu::default(),
            layers: BTreeMap::new(),
            tables: HashMap::new(),
            tower: None,
            last_head: None,
        };
        Self { all: backends.into_iter().map(shard).collect(), identity: None }
    }

    /// Divides the host's CPU among them, for the experts that are kept in its memory.
    pub fn with_host(mut self, host: HostCpu) -> Self {
        let threads = (host.threads / self.all.len()).max(1);
        self.all.iter_mut().for_each(|shard| shard.host = HostCpu { threads, ..host });
        self
    }

    fn drop_unneeded(&mut self, spec: &ModelSpec, assignment: &Assignment) {
        let is_same = self.identity.replace(identity(assignment)) == self.identity;
        let tables = table_names(spec, assignment);
        for shard in &mut self.all {
            let kept: Vec<_> =
                shard.layers.keys().copied().filter(|&it| is_same && shard.keeps(assignment, it)).collect();
            shard.layers.retain(|index, _| kept.contains(index));
            shard.tables.retain(|name, _| is_same && tables.iter().flatten().any(|wanted| wanted == name));
            shard.tower.take_if(|_| !is_same || assignment.layers.start > 0);
            shard.last_head = None;
        }
    }

    /// Comes before [`load`](Self::load), if anything is to be kept of the caches. `tick` is called for each layer.
    pub fn carry_over(
        &mut self,
        assignment: &Assignment,
        inheritance: &Inheritance,
        block_store: &BlockStore,
        tick: impl Fn(),
    ) -> Result<(), Error> {
        let spec = &assigned_spec(assignment)?;
        if self.identity != Some(identity(assignment)) {
            self.drop_unneeded(spec, assignment);
        }
        let is_terminal = assignment.layers.end as usize == spec.layers.len();
        let layers = (assignment.layers.start..assignment.layers.end + u32::from(is_terminal)).collect();
        block_store.carry_over(&mut Succession { shards: self, spec, assignment }, layers, inheritance, tick)
    }

    /// Drops the weights that `assignment` doesn't need and loads the rest, and returns how many layers that was.
    /// `go_on` is asked before each tensor. If it says no, the layers loaded so far stay.
    pub fn load(
        &mut self,
        assignment: &Assignment,
        weights: &Weights,
        go_on: &(dyn Fn() -> bool + Sync),
    ) -> Result<usize, Error> {
        let spec = &assigned_spec(assignment)?;
        let range = &(assignment.layers.start as usize..assignment.layers.end as usize);
        self.drop_unneeded(spec, assignment);
        let tables = &table_names(spec, assignment);

        let count = self.all.len();
        let load = |rank: usize, shard: &mut Shard<B>| {
            let host = shard.host;
            let lookup = &mut |name: &str| {
                if go_on() { Ok(weights.find(name)?) } else { Err(Error::Superseded) }
            };
            let loader =
                &mut Loader { backend: &mut shard.backend, spec, assignment, rank: spec.rank(rank, count)?, lookup };
            let lacking: Vec<_> = range.clone().filter(|index| !shard.layers.contains_key(index)).collect();
            for &index in &lacking {
                shard.layers.insert(index, Layer::load(loader, index, host)?);
            }
            for name in tables.iter().flatten().filter(|_| rank == 0) {
                if !shard.tables.contains_key(name) {
                    shard.tables.insert(name.clone(), loader.table(name, None)?);
                }
            }
            if let Some(vision) =
                spec.vision.as_ref().filter(|_| rank == 0 && range.start == 0 && shard.tower.is_none())
            {
                shard.tower = Some(Tower::load(loader, vision)?);
            }
            Ok(lacking.len())
        };
        let (first, others) = self.all.split_first_mut().expect("a stage has a device");
        std::thread::scope(|scope| {
            let others: Vec<_> =
                (1..).zip(others).map(|(rank, shard)| scope.spawn(move || load(rank, shard))).collect();
            let loaded = load(0, first);
            others
                .into_iter()
                .try_for_each(|other| other.join().unwrap_or(Err(Error::ComputeStopped)).map(drop))
                .and(loaded)
        })
    }
}

/// The shards between two plans.
struct Succession<'a, B: Backend> {
    shards: &'a mut Shards<B>,
    spec: &'a ModelSpec,
    assignment: &'a Assignment,
}

impl<B: Backend> Caches for Succession<'_, B> {
    fn kinds(&mut self) -> Vec<(u32, BlockKind)> {
        let first = &mut self.shards.all[0];
        caches::kinds(first.layers.iter_mut(), first.last_head.as_mut())
    }

    fn copy(&mut self, copying: Arc<Copying>) -> Result<Vec<ShardBytes>, Error> {
        let is_head = copying.layer as usize == self.spec.layers.len();
        let shards = self.shards.all.iter_mut().enumerate().filter(|(rank, _)| *rank == 0 || !is_head);
        shards.map(|(rank, shard)| shard.copy(rank, &copying)).collect()
    }
}

impl<B: Backend> Replanned for Succession<'_, B> {
    fn stays(&self, layer: u32) -> bool {
        self.shards.all.iter().all(|shard| shard.keeps(self.assignment, layer as usize))
    }

    fn returns(&self, layer: u32) -> bool {
        layer as usize == self.spec.layers.len() && layer == self.assignment.layers.end
    }

    fn drop_others(&mut self) {
        self.shards.drop_unneeded(self.spec, self.assignment);
    }

    fn resize(&mut self, layer: u32) -> Result<(), Error> {
        for Shard { backend, layers, .. } in &mut self.shards.all {
            let sizes = CacheSizes::assigned(self.assignment);
            layers.get_mut(&(layer as usize)).map(|layer| layer.mixer.resize(backend, sizes)).transpose()?;
        }
        Ok(())
    }

    fn needs_resizing(&self, layer: u32) -> bool {
        let sizes = self.shards.all[0].layers.get(&(layer as usize)).and_then(|layer| layer.mixer.sizes);
        sizes != Some(CacheSizes::assigned(self.assignment))
    }
}

//! A rank's share of the layers of a Gemma 4 assistant. They read the trunk's cache, so they are divided as that is.

use std::collections::BTreeMap;

use baton_kernels::Backend;

use super::experts::HostCpu;
use super::layer::Layer;
use super::layouts::Layouts;
use super::loader::Loader;
use super::workspace::{Share, Workspace};
use crate::Error;

pub struct AssistantLayers<B: Backend> {
    layers: Vec<Layer<B>>,
    pub rows: Workspace<B>,
}

impl<B: Backend> AssistantLayers<B> {
    /// The `loader` has the assistant's spec and tensors. The `trunk` has its caches already.
    pub fn load(loader: &mut Loader<B>, trunk: &mut BTreeMap<usize, Layer<B>>) -> Result<Self, Error> {
        let Loader { spec, assignment, rank, .. } = *loader;
        let all = 0..spec.layers.len();
        let host = HostCpu::default();
        let layers = all.clone().map(|index| Layer::load(loader, index, host)).collect::<Result<Vec<_>, _>>()?;
        for (holder, heads) in layers.iter().filter_map(|layer| layer.mixer.holder()) {
            let holder =
                trunk.get_mut(&holder).ok_or(Error::Protocol("an assistant without the cache that it reads"))?;
            loader.backend.add_readers(&holder.mixer.attention().cache, heads);
        }
        let share = Share { spec, assignment, layers: all, rank, host };
        Ok(Self { layers, rows: Workspace::new(loader.backend, share, assignment.max_step_tokens as usize)? })
    }

    pub fn forward(&mut self, backend: &mut B, trunk: &mut BTreeMap<usize, Layer<B>>, layouts: &Layouts) {
        self.rows.arrange(backend, layouts);
        for layer in &mut self.layers {
            let holder = layer.mixer.holder().and_then(|(holder, _)| trunk.get_mut(&holder));
            layer.forward(backend, &mut self.rows, holder.map(|holder| holder.mixer.attention()));
        }
    }
}

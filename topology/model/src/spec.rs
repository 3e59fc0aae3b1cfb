//! A whole model, and what follows from its list of layers.

use baton_wire::Token;

use crate::limits::{MAX_DIMENSION, MAX_HEAD_DIM, positive, require, within};
use crate::{
    Cache, Embedding, Error, Forms, Head, HyperConnection, Layer, Linear, Mixer, Norm, Rank, Scope, Storage, Weight,
};

#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    pub vocab: usize,
    pub hidden: usize,
    /// With an encoder and a decoder, those of both.
    pub max_positions: usize,
    /// Multiplies each token's row of the embedding table.
    pub embedding_scale: f32,
    /// That of the decoder.
    pub embedding: Embedding,
    pub layers: Vec<Layer>,
    pub encoder: Option<Encoder>,
    pub vision: Option<Box<Vision>>,
    pub head: Head,
    pub mtp: Mtp,
    pub storage: Storage,
}

/// A model's first layers, which take a whole source at once. Any further layers are its decoder.
#[derive(Clone, Debug, PartialEq)]
pub struct Encoder {
    pub layers: usize,
    /// The most tokens of a source.
    pub max_positions: usize,
    pub embedding: Embedding,
    /// After its last layer.
    pub norm: Option<Norm>,
    /// The modules that hold its numbered layers, and the decoder's.
    pub(crate) modules: [&'static str; 2],
}

/// A small model that drafts for Gemma 4. Its layers have only queries, and read the trunk's cache.
#[derive(Clone, Debug, PartialEq)]
pub struct Assistant {
    /// Its embedding table serves only as its LM head.
    pub model: ModelSpec,
    /// From the trunk's embedding and hidden state to its own width, and from that to the next draft's hidden state.
    pub projections: [Linear; 2],
}

/// A vision tower: an encoder of patches, whose outputs take the place of some tokens' embeddings.
#[derive(Clone, Debug, PartialEq)]
pub struct Vision {
    /// It has no vocabulary, and its final norm comes before the connector.
    pub tower: ModelSpec,
    /// The side of a patch in pixels, and that of a token in patches.
    pub patch: usize,
    pub merge: usize,
    /// A convolution, by colour, frame, row and column. A picture is the same in every frame.
    pub patch_embedding: Linear,
    /// A square of `grid_side` rows by as many, which is stretched over a picture's patches.
    pub positions: Weight,
    pub grid_side: usize,
    /// It takes a token's patches side by side. GELU stands between its layers.
    pub connector: Vec<Linear>,
    /// For each colour, what takes a byte to the tower's input: a factor, and then a term.
    pub normalization: [[f32; 2]; 3],
    pub resizing: Resizing,
    /// As Pillow numbers its filters.
    pub filter: u8,
    /// What stands in a prompt for each of a picture's tokens, and how many there can be.
    pub token: Token,
    pub max_tokens: usize,
}

/// How an image becomes pictures. Sizes are in pixels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resizing {
    /// Idefics3's: square tiles of the image at this size, if it `splits`, and then all of it as one more.
    Tiles { side: usize, longest_edge: usize, splits: bool },
    /// Qwen's: one picture of about the same shape, with an area within these.
    Area { least: usize, most: usize },
}

impl Vision {
    pub fn token_side(&self) -> usize {
        self.patch * self.merge
    }

    pub fn max_patches(&self) -> usize {
        self.max_tokens * self.merge * self.merge
    }

    /// All of them, by the tower's names.
    pub fn tensors(&self) -> Vec<Forms> {
        let linears = self.connector.iter().chain([&self.patch_embedding]).cloned().flat_map(Linear::required);
        let layers = (0..self.tower.layers.len()).flat_map(|layer| self.tower.layer_tensors(layer));
        linears.chain([self.positions.clone().required()]).chain(layers).collect()
    }
}

/// What an MTP head for the model is like, whether it is the checkpoint's own or comes in a file.
#[derive(Clone, Debug, PartialEq)]
pub struct Mtp {
    /// The config says that the checkpoint has one. Only the tensors can say for sure.
    pub claimed: bool,
    pub layer: Layer,
    pub(crate) place: MtpPlace,
    pub eagle: Option<Eagle>,
    /// It drafts in place of `layer`.
    pub assistant: Option<Box<Assistant>>,
}

/// What sets an EAGLE-3 head apart. Its state is made from the inputs of several of the trunk's layers, and its attention
/// reads that state and the embedding side by side.
#[derive(Clone, Debug, PartialEq)]
pub struct Eagle {
    /// Those layers, in order. The one after the last stands for the last one's output.
    pub taps: Vec<usize>,
    /// The rows of its own LM head.
    pub draft_vocab: usize,
    /// Its final norm, which its others are like.
    pub norm: Norm,
    /// What it reads passes through one norm, or each part through its own.
    pub norms_together: bool,
    pub norms_apart: bool,
    /// Its residual stream starts from the state after its norm.
    pub norms_residual: bool,
    /// The next draft's state is taken after the final norm.
    pub norms_output: bool,
}

/// Where safetensors keep the head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MtpPlace {
    /// Under `mtp.`, with its layer under `mtp.layers.0.`.
    Apart,
    /// As one more layer of the model.
    AfterLayers,
    /// All under `mtp.0.`.
    Numbered,
}

impl ModelSpec {
    /// The one after the last is the MTP head's, here and in the other methods that take a layer's number.
    pub fn layer(&self, index: usize) -> &Layer {
        self.layers.get(index).unwrap_or(&self.mtp.layer)
    }

    fn all_layers(&self) -> impl Iterator<Item = &Layer> {
        self.layers.iter().chain([&self.mtp.layer])
    }

    pub fn layer_scope(&self, index: usize) -> Scope {
        self.scope(if index == self.layers.len() { "mtp.layers.0".into() } else { format!("model.layers.{index}") })
    }

    /// That of the final norm, and of all else outside the layers.
    pub fn head_scope(&self) -> Scope {
        self.scope("model".into())
    }

    pub(crate) fn scope(&self, prefix: String) -> Scope {
        Scope { prefix, hidden: self.hidden }
    }

    /// With those that come just before the first layer of an encoder or a decoder, or just after an encoder's last.
    pub fn layer_tensors(&self, index: usize) -> Vec<Forms> {
        let mut tensors = self.layer(index).tensors(&self.layer_scope(index));
        if index == self.layers.len() {
            tensors.extend(self.mtp_tensors());
        }
        tensors.extend(self.norm_after(index).iter().flat_map(|norm| norm.tensors(&self.head_scope())));
        let embedding = match &self.encoder {
            Some(encoder) if index == 0 => Some(&encoder.embedding),
            _ => (index == self.encoder_layers() && index < self.layers.len()).then_some(&self.embedding),
        };
        tensors.extend(embedding.into_iter().flat_map(|embedding| embedding.tensors(&self.head_scope())));
        tensors
    }

    /// The width of the residual, with all its streams.
    pub fn residual_width(&self) -> usize {
        self.hidden * self.head.hyper.map_or(1, |hyper| hyper.streams)
    }

    /// How many keys a token's selection has, if that layer takes it over from the one before.
    pub fn reused_keys(&self, index: usize) -> usize {
        match self.layers.get(index).map(|layer| &layer.mixer.body) {
            Some(Mixer::Latent(latent)) if latent.reuses_selection => latent.indexer.map_or(0, |it| it.top_k),
            _ => 0,
        }
    }

    /// How many values that layer takes from the one before, beside the residual stream. They are those keys, or what
    /// entered the first layer, for per-layer embeddings.
    pub fn carried_width(&self, index: usize) -> usize {
        let embeds = index > 0 && self.layers.get(index).is_some_and(|layer| layer.embedding.is_some());
        if embeds { self.hidden } else { self.reused_keys(index) }
    }

    /// The most values that cross a link for one token.
    pub fn link_width(&self) -> usize {
        let carried = (0..self.layers.len()).map(|index| self.carried_width(index)).max().unwrap_or(0);
        self.residual_width() + carried + self.mtp.eagle.as_ref().map_or(0, |eagle| eagle.taps.len() * self.hidden)
    }

    /// The numbers of the first layers that have the same mixer as this one, and the same feed-forward block.
    /// Layers of one kind share their working space.
    pub fn kinds(&self, index: usize) -> [usize; 2] {
        let layer = self.layer(index);
        let mixer = self.all_layers().position(|other| other.mixer.body == layer.mixer.body);
        let feed_forward = self.all_layers().position(|other| other.feed_forward.body == layer.feed_forward.body);
        [mixer, feed_forward].map(|first| first.unwrap_or(index))
    }

    /// About how many bytes of working space a GPU needs for each row of a step.
    pub fn working_bytes(&self) -> usize {
        let of_new_kinds = |(index, layer): (usize, &Layer)| {
            let [mixer, feed_forward] = self.kinds(index).map(|first| usize::from(first == index));
            mixer * layer.mixer.body.working_values()
                + feed_forward * layer.feed_forward.body.working_values(self.hidden)
        };
        let embedding = self.layers[0].embedding.map_or(0, |embedding| 4 * embedding.width);
        size_of::<f32>()
            * (6 * self.link_width() + embedding + self.layers.iter().enumerate().map(of_new_kinds).sum::<usize>())
    }

    pub fn has_experts(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.feed_forward.body, crate::FeedForward::Experts(_)))
    }

    pub fn is_recurrent(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.mixer.body.caches()[..], [Cache::Recurrent { .. }]))
    }

    /// Whether a window of drafts may be a tree, for which its layers must keep nothing but keys and values.
    pub fn verifies_trees(&self) -> bool {
        let is_plain = |layer: &Layer| match &layer.mixer.body {
            Mixer::Attention(_) => true,
            Mixer::Latent(latent) => latent.indexer.is_none(),
            Mixer::Compressed(_) | Mixer::GatedDelta(_) => false,
        };
        self.encoder.is_none() && self.all_layers().all(is_plain)
    }

    /// How many tokens the sliding-window layers need kept, if there are any.
    pub fn window(&self) -> Option<usize> {
        self.layers.iter().flat_map(|layer| layer.mixer.body.caches()).filter_map(Cache::window).max()
    }

    /// One of `count` ranks, if every layer divides among them.
    pub fn rank(&self, index: usize, count: usize) -> Result<Rank, Error> {
        let divides =
            |&count: &usize| self.sharded_layers().all(|layer| layer.share(Rank { index: 0, count }).is_some());
        match divides(&count) {
            true => Ok(Rank { index, count }),
            false => {
                let fitting = (1..=MAX_DIMENSION / MAX_HEAD_DIM).filter(divides).collect();
                Err(Error::Ranks { ranks: count, fitting })
            }
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        within("vocab_size", self.vocab, 1..=MAX_DIMENSION)?;
        within("hidden_size", self.hidden, 1..=MAX_DIMENSION)?;
        within("max_position_embeddings", self.max_positions, 2..=MAX_DIMENSION)?;
        let epsilon = self.layers[0].mixer.norm.epsilon;
        require(
            epsilon >= 0.0 && epsilon.is_finite(),
            "rms_norm_eps or layer_norm_eps must be finite and not negative",
        )?;
        positive("embedding_multiplier", self.embedding_scale)?;
        positive("logits_scaling", self.head.logit_scale)?;
        self.head.soft_cap.iter().try_for_each(|&cap| positive("final_logit_softcapping", cap))?;
        self.head.hyper.iter().try_for_each(HyperConnection::check)?;
        self.all_layers().try_for_each(Layer::check)?;
        require(!self.is_recurrent() || self.window().is_none(), "recurrent layers can't go with sliding windows")
    }
}

//! One layer: a mixer and a feed-forward block, each with its norms.

use crate::limits::positive;
use crate::{Attention, Error, FeedForward, Forms, HyperConnection, LayerEmbedding, Mixer, Norm, Rank, Scope, Weight};

#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    pub mixer: Block<Mixer>,
    /// In a decoder, attention to the encoder's output. Its heads are like the mixer's, whose cache it shares.
    pub cross_attention: Option<Block<Attention>>,
    pub feed_forward: Block<FeedForward>,
    pub embedding: Option<LayerEmbedding>,
    /// A stored number multiplies the residual stream at its end.
    pub has_scalar: bool,
}

/// It adds `scale * post_norm(body(norm(x)))` to the residual stream `x`.
#[derive(Clone, Debug, PartialEq)]
pub struct Block<T> {
    pub norm: Norm,
    pub norm_place: NormPlace,
    pub body: T,
    pub post_norm: Option<Norm>,
    pub scale: f32,
    /// With one, `x` is several streams, which this reads and writes.
    pub hyper: Option<HyperConnection>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormPlace {
    Input,
    /// As in the first transformers, the residual stream becomes `norm(x + body(x))`.
    Sum,
}

impl<T> Block<T> {
    pub(crate) fn pre_normed(norm: Norm, body: T) -> Self {
        Self::new(norm, NormPlace::Input, body)
    }

    pub(crate) fn new(norm: Norm, norm_place: NormPlace, body: T) -> Self {
        Self { norm, norm_place, body, post_norm: None, scale: 1.0, hyper: None }
    }

    /// Whether the body's output goes into the residual stream as it is.
    pub fn is_plain(&self) -> bool {
        self.post_norm.is_none() && self.scale == 1.0 && self.hyper.is_none()
    }

    fn own_tensors(&self, scope: &Scope) -> impl Iterator<Item = Forms> {
        let norms = [&self.norm].into_iter().chain(&self.post_norm).flat_map(|norm| norm.tensors(scope));
        norms.chain(self.hyper.iter().flat_map(|hyper| hyper.tensors(scope)))
    }
}

impl Layer {
    /// With a norm like `norm` before each block, under Llama's names.
    pub(crate) fn pre_normed(norm: Norm, mixer: Mixer, feed_forward: FeedForward) -> Self {
        let mixer = Block::pre_normed(norm.named("input_layernorm"), mixer);
        Self::new(mixer, Block::pre_normed(norm.named("post_attention_layernorm"), feed_forward))
    }

    pub(crate) fn new(mixer: Block<Mixer>, feed_forward: Block<FeedForward>) -> Self {
        Self { mixer, cross_attention: None, feed_forward, embedding: None, has_scalar: false }
    }

    pub fn scalar(&self, scope: &Scope) -> Option<Weight> {
        self.has_scalar.then(|| scope.tensor("layer_scalar", &[1]))
    }

    /// A layer of the size of that rank's share, if it divides.
    pub fn share(&self, rank: Rank) -> Option<Self> {
        let cross_attention = match &self.cross_attention {
            Some(block) => Some(Block { body: block.body.share(rank)?, ..*block }),
            None => None,
        };
        Some(Self {
            mixer: Block { body: self.mixer.body.share(rank)?, ..self.mixer },
            cross_attention,
            feed_forward: Block { body: self.feed_forward.body.share(rank)?, ..self.feed_forward },
            ..*self
        })
    }

    pub(crate) fn tensors(&self, scope: &Scope) -> Vec<Forms> {
        let mut tensors = self.mixer.body.tensors(scope);
        tensors.extend(self.mixer.own_tensors(scope).chain(self.feed_forward.own_tensors(scope)));
        tensors.extend(self.feed_forward.body.tensors(scope));
        for block in self.cross_attention.iter() {
            tensors.extend(block.body.tensors(scope).into_iter().chain(block.own_tensors(scope)));
        }
        tensors.extend(self.embedding.iter().flat_map(|embedding| embedding.tensors(scope)));
        tensors.extend(self.scalar(scope).map(Weight::required));
        tensors
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.mixer.body.check()?;
        self.feed_forward.body.check()?;
        self.embedding.iter().try_for_each(LayerEmbedding::check)?;
        [self.mixer.scale, self.feed_forward.scale].into_iter().try_for_each(|it| positive("residual_multiplier", it))
    }
}

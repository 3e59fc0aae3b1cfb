//! Framing: a little-endian 32-bit length, then an rkyv archive that is validated before use.

use std::marker::PhantomData;

use rkyv::api::high::{HighDeserializer, HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor;
use rkyv::ser::allocator::ArenaHandle;
use rkyv::util::AlignedVec;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::Error;
use crate::lanes::Striped;

/// The largest message that is sent or accepted.
pub const MAX_FRAME_BYTES: usize = 256 << 20;

/// A frame's buffer grows by this much at a time, so a length alone can't make the receiver allocate.
const GROWTH_BYTES: usize = 1 << 20;

/// A type that can cross a link.
pub trait Message: Sized {
    fn encode(&self) -> Result<AlignedVec, Error>;
    fn decode(bytes: &AlignedVec) -> Result<Self, Error>;
}

impl<T> Message for T
where
    T: rkyv::Archive + for<'a> rkyv::Serialize<HighSerializer<AlignedVec, ArenaHandle<'a>, rancor::BoxedError>>,
    T::Archived: for<'a> CheckBytes<HighValidator<'a, rancor::BoxedError>>
        + rkyv::Deserialize<T, HighDeserializer<rancor::BoxedError>>,
{
    fn encode(&self) -> Result<AlignedVec, Error> {
        let bytes = rkyv::to_bytes(self).map_err(malformed)?;
        if bytes.len() > MAX_FRAME_BYTES { Err(Error::TooLarge(bytes.len())) } else { Ok(bytes) }
    }

    fn decode(bytes: &AlignedVec) -> Result<Self, Error> {
        rkyv::from_bytes(bytes).map_err(malformed)
    }
}

fn malformed(error: rancor::BoxedError) -> Error {
    Error::Malformed(error.to_string().replace('\n', "; "))
}

/// The sending half of a channel.
pub struct Sender<T>(Striped<quinn::SendStream>, PhantomData<fn(T)>);

impl<T: Message> Sender<T> {
    pub(crate) fn new(stream: Striped<quinn::SendStream>) -> Self {
        Self(stream, PhantomData)
    }

    pub(crate) fn retype<U>(self) -> Sender<U> {
        Sender(self.0, PhantomData)
    }

    /// Not cancel-safe: dropping the future may leave half a frame on the stream.
    pub async fn send(&mut self, message: &T) -> Result<(), Error> {
        let bytes = message.encode()?;
        // One write, so that the length never leaves in a packet of its own.
        let frame = [&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat();
        self.0.write(frame.into()).await
    }

    /// Ends the channel, and waits until the peer has everything or has gone.
    pub async fn finish(self) {
        self.0.finish().await;
    }
}

/// The receiving half of a channel.
pub struct Receiver<T>(Striped<quinn::RecvStream>, PhantomData<fn() -> T>);

impl<T: Message> Receiver<T> {
    pub(crate) fn new(stream: Striped<quinn::RecvStream>) -> Self {
        Self(stream, PhantomData)
    }

    pub(crate) fn retype<U>(self) -> Receiver<U> {
        Receiver(self.0, PhantomData)
    }

    /// Not cancel-safe: dropping the future may lose half a frame.
    pub async fn receive(&mut self) -> Result<T, Error> {
        self.receive_with_progress(|| {}).await
    }

    /// The same. It calls `progress` whenever some more of the message has come.
    pub async fn receive_with_progress(&mut self, progress: impl Fn()) -> Result<T, Error> {
        read_frame(&mut self.0, progress).await
    }
}

async fn read_frame<T: Message>(stream: &mut (impl AsyncRead + Unpin), progress: impl Fn()) -> Result<T, Error> {
    let length = stream.read_u32_le().await.map_err(Error::closed)? as usize;
    if length > MAX_FRAME_BYTES {
        return Err(Error::TooLarge(length));
    }
    let mut bytes = AlignedVec::new();
    while bytes.len() < length {
        let filled = bytes.len();
        bytes.resize(length.min(filled + GROWTH_BYTES), 0);
        stream.read_exact(&mut bytes[filled..]).await.map_err(Error::closed)?;
        progress();
    }
    T::decode(&bytes)
}

#[cfg(test)]
pub(crate) mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::*;

    pub(crate) fn step() -> Step {
        let span = Span {
            inputs: Default::default(),
            sequence: SequenceId(7),
            epoch: Epoch(1),
            start: Position(20),
            tokens: vec![Token(5), Token(6)],
            pages: vec![PageId(3), PageId(9)],
            kind: SpanKind::Prefill { next: Some(Token(4)), score: true },
            sampling: Sampling::GREEDY,
            window_pages: Some(WindowPages { first: 1, ids: vec![PageId(2)] }),
            state: None,
            tentative: 0,
            alternatives: Vec::new(),
            draft_depth: 3,
            void: false,
        };
        let commands = vec![Command::Release { sequence: SequenceId(2) }];
        Step { id: StepId(4), commands, spans: vec![span], activations: vec![1.5, -0.25], ..Step::default() }
    }

    fn framed(step: &Step) -> Vec<u8> {
        let bytes = step.encode().unwrap();
        [&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat()
    }

    fn read(mut bytes: &[u8]) -> Result<Step, Error> {
        read_frame(&mut bytes, || {}).now_or_never().unwrap()
    }

    #[test]
    fn a_step_larger_than_the_growth_size_survives() {
        let step = Step { activations: (0..GROWTH_BYTES).map(|i| i as f32).collect(), ..step() };
        assert_eq!(read(&framed(&step)).unwrap(), step);
    }

    #[test]
    fn a_length_over_the_limit_is_refused_before_reading() {
        assert!(matches!(read(&(MAX_FRAME_BYTES as u32 + 1).to_le_bytes()), Err(Error::TooLarge(_))));
    }

    #[test]
    fn every_truncation_is_an_error() {
        let frame = framed(&step());
        assert!((0..frame.len()).all(|length| matches!(read(&frame[..length]), Err(Error::Closed(_)))));
    }

    #[test]
    fn pointers_out_of_the_frame_are_malformed() {
        let mut frame = framed(&step());
        frame[4..].fill(0x7f);
        assert!(matches!(read(&frame), Err(Error::Malformed(_))));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn damage_never_yields_more_than_was_sent(damage in prop::collection::vec((any::<usize>(), any::<u8>()), 1..6)) {
            let mut frame = framed(&step());
            for (at, byte) in damage {
                let at = at % frame.len();
                frame[at] = byte;
            }
            if let Ok(step) = read(&frame) {
                prop_assert!(framed(&step).len() <= frame.len());
            }
        }

        /// Small numbers make the likeliest lengths and offsets, so they get furthest into the validator.
        #[test]
        fn no_bytes_crash_any_decoder_or_yield_more_than_they_are(words in prop::collection::vec(prop_oneof![9 => -64..16i32, 1 => any::<i32>()], 0..80)) {
            fn check<T: Message>(frame: &[u8]) -> bool {
                let message = read_frame::<T>(&mut &frame[..], || {}).now_or_never().unwrap();
                message.map_or(true, |message| message.encode().unwrap().len() <= frame.len())
            }
            let frame: Vec<_> = [4 * words.len() as i32].iter().chain(&words).flat_map(|word| word.to_le_bytes()).collect();
            let decoders = [check::<Purpose>, check::<AbridgedStep>, check::<Stamped<Verdict>>, check::<Question>, check::<Finding>, check::<ToStage>, check::<FromStage>, check::<WeightRequest>, check::<WeightReply>];
            prop_assert!(decoders.iter().all(|decoder| decoder(&frame)));
        }
    }
}

//! Links: QUIC connections whose peers have proved the cluster key and agreed on the protocol version.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::select_ok;
use quinn::{Connection, ConnectionError, Endpoint, RecvStream, SendStream};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::key::PEER_NAME;
use crate::lanes::{self, LANES, Striped};
use crate::{ClusterKey, Error, Message, PROTOCOL_VERSION, Purpose, Receiver, Sender, Traffic, transport};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);

/// A connection to one peer. It closes once it and all its channels are dropped.
#[derive(Clone)]
pub struct Link {
    connection: Connection,
    /// The streams of the channel that is being opened. The lock keeps a channel's streams consecutive.
    opening: Arc<Mutex<Vec<(SendStream, RecvStream)>>>,
    /// The same for the channel that is being accepted.
    accepting: Arc<Mutex<Vec<(SendStream, RecvStream)>>>,
}

impl Link {
    fn new(connection: Connection) -> Self {
        Self { connection, opening: Arc::default(), accepting: Arc::default() }
    }

    /// Connects to `HOST:PORT`, by whichever of the host's addresses answers first.
    pub async fn dial(address: &str, key: &ClusterKey) -> Result<Self, Error> {
        Self::dial_as(address, key, PROTOCOL_VERSION).await
    }

    async fn dial_as(address: &str, key: &ClusterKey, version: u32) -> Result<Self, Error> {
        let peers = tokio::net::lookup_host(address).await.map_err(unreachable)?;
        let attempts: Vec<_> = peers.map(|peer| Box::pin(connect(peer, key, version))).collect();
        if attempts.is_empty() {
            return Err(unreachable("the name has no address"));
        }
        select_ok(attempts).await.map(|(outcome, _)| outcome)?
    }

    /// Opens an ordered channel that sends `Out` and receives `In`.
    pub async fn open<Out: Message, In: Message>(
        &self,
        purpose: Purpose,
    ) -> Result<(Sender<Out>, Receiver<In>), Error> {
        let (send, receive) = gather(&self.opening, || self.connection.open_bi()).await?;
        send.set_priority(priority(purpose));
        let mut sender = Sender::new(send);
        sender.send(&purpose).await?;
        Ok((sender.retype(), Receiver::new(receive)))
    }

    /// Waits for the peer to open a channel.
    pub async fn accept(&self) -> Result<(Purpose, Channel), Error> {
        let (send, receive) = gather(&self.accepting, || self.connection.accept_bi()).await?;
        let mut receiver = Receiver::new(receive);
        let purpose = receiver.receive().await?;
        send.set_priority(priority(purpose));
        Ok((purpose, Channel(Sender::new(send), receiver)))
    }

    /// The quickest of a few round trips to a peer that answers with [`Channel::echo`].
    pub async fn round_trip(&self) -> Result<Duration, Error> {
        let (mut there, mut back) = self.open::<u8, u8>(Purpose::Echo).await?;
        let mut quickest = Duration::MAX;
        for number in 0..4 {
            let start = Instant::now();
            there.send(&number).await?;
            timeout(HANDSHAKE_TIMEOUT, back.receive()).await.map_err(|_| unreachable("no answer over UDP"))??;
            quickest = quickest.min(start.elapsed());
        }
        Ok(quickest)
    }

    /// Returns once the link has closed, or nothing has come over it for `timeout` longer than keep-alives allow.
    pub async fn failure(&self, timeout: Duration) -> Error {
        // Counted in short sleeps, so that a pause of this process isn't blamed on the peer.
        const LOOKS: u32 = 8;
        let silence = async {
            let mut heard = 0;
            let mut looks = 0;
            while looks < LOOKS {
                tokio::time::sleep((timeout + transport::KEEP_ALIVE) / LOOKS).await;
                let now = self.connection.stats().udp_rx.datagrams;
                looks = if std::mem::replace(&mut heard, now) == now { looks + 1 } else { 0 };
            }
        };
        tokio::select! {
            closed = self.connection.closed() => Error::closed(closed),
            () = silence => unreachable("it has fallen silent"),
        }
    }

    /// The other side's.
    pub fn address(&self) -> SocketAddr {
        self.connection.remote_address()
    }

    pub fn traffic(&self) -> Traffic {
        let stats = self.connection.stats();
        Traffic {
            round_trip_micros: stats.path.rtt.as_micros() as u32,
            least_round_trip_micros: stats.path.min_rtt.as_micros() as u32,
            sent_bytes: stats.udp_tx.bytes,
            received_bytes: stats.udp_rx.bytes,
            sent_packets: stats.path.sent_packets,
            lost_packets: stats.path.lost_packets,
        }
    }

    /// Ends the link and all its channels at once.
    pub fn close(&self) {
        self.connection.close(0u32.into(), b"");
    }
}

/// Collects a channel's streams. If it is cancelled, the next call takes over those that it has.
async fn gather<F: Future<Output = Result<(SendStream, RecvStream), ConnectionError>>>(
    streams: &Mutex<Vec<(SendStream, RecvStream)>>,
    next: impl Fn() -> F,
) -> Result<(Striped<SendStream>, Striped<RecvStream>), Error> {
    let mut streams = streams.lock().await;
    while streams.len() < LANES {
        streams.push(next().await.map_err(Error::closed)?);
    }
    Ok(lanes::join(std::mem::take(&mut streams)))
}

/// Small messages pass steps, and steps pass transfers that no token waits for.
fn priority(purpose: Purpose) -> i32 {
    match purpose {
        Purpose::Control(..) | Purpose::Peer | Purpose::Verdicts(_) | Purpose::Echo => 2,
        Purpose::Steps(_) => 1,
        Purpose::Weights | Purpose::Mirror(_) | Purpose::Restore(_) | Purpose::Inspect => 0,
    }
}

/// The outer error is silence, after which another address is worth waiting for; the inner one is a peer's refusal.
async fn connect(peer: SocketAddr, key: &ClusterKey, version: u32) -> Result<Result<Link, Error>, Error> {
    let local: IpAddr = match peer.ip() {
        ip if ip.is_loopback() => ip,
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let (endpoint, settings) = transport::bind((local, 0).into(), None).map_err(unreachable)?;
    let mut config = quinn::ClientConfig::new(key.client.clone());
    config.transport_config(settings);
    let connecting = endpoint.connect_with(config, peer, PEER_NAME).map_err(unreachable)?;
    let handshake = async {
        let connection = connecting.await.map_err(refusal)?;
        let (mut send, receive) = connection.open_bi().await.map_err(refusal)?;
        exchange_versions(&mut send, receive, version).await?;
        Ok(Link::new(connection))
    };
    timeout(HANDSHAKE_TIMEOUT, handshake).await.map_err(|_| unreachable("no answer over UDP"))
}

/// Both sides send their version as four bytes on the first stream. No release may change this exchange.
async fn exchange_versions(send: &mut SendStream, mut receive: RecvStream, ours: u32) -> Result<(), Error> {
    send.write_all(&ours.to_le_bytes()).await.map_err(Error::closed)?;
    let mut theirs = [0; 4];
    receive.read_exact(&mut theirs).await.map_err(Error::closed)?;
    match u32::from_le_bytes(theirs) {
        theirs if theirs == ours => Ok(()),
        theirs => {
            // Closing now could overtake our version, and leave the peer guessing why.
            _ = send.finish();
            _ = send.stopped().await;
            Err(Error::WrongVersion { ours, theirs })
        }
    }
}

fn unreachable(reason: impl ToString) -> Error {
    Error::Unreachable(reason.to_string())
}

fn refusal(error: ConnectionError) -> Error {
    let code = match &error {
        ConnectionError::TransportError(local) => u64::from(local.code),
        ConnectionError::ConnectionClosed(remote) => u64::from(remote.error_code),
        _ => 0,
    };
    // These codes carry TLS alerts (RFC 9000, section 20.1), and only certificates can fail between Baton's peers.
    if (0x100..0x200).contains(&code) { Error::WrongKey } else { Error::closed(error) }
}

/// A channel that the peer opened, before its purpose has given it message types.
pub struct Channel(Sender<Purpose>, Receiver<Purpose>);

impl Channel {
    pub fn split<Out: Message, In: Message>(self) -> (Sender<Out>, Receiver<In>) {
        (self.0.retype(), self.1.retype())
    }

    /// Serves [`Purpose::Echo`].
    pub async fn echo(self) {
        let (mut back, mut here) = self.split::<u8, u8>();
        while let Ok(number) = here.receive().await
            && back.send(&number).await.is_ok()
        {}
    }
}

/// A UDP port that accepts links.
pub struct Listener {
    endpoint: Endpoint,
    address: SocketAddr,
}

impl Listener {
    pub fn bind(address: SocketAddr, key: &ClusterKey) -> Result<Self, Error> {
        let failed = |reason| Error::Listen { address, reason };
        let (endpoint, _) = transport::bind(address, Some(key)).map_err(failed)?;
        Ok(Self { address: endpoint.local_addr().map_err(failed)?, endpoint })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Tells the peers, so that they need not wait to find it silent.
    pub async fn close(self) {
        self.endpoint.close(0u32.into(), b"the stage has ended");
        _ = timeout(Duration::from_millis(100), self.endpoint.wait_idle()).await;
    }

    pub async fn accept(&self) -> Option<Arrival> {
        self.endpoint.accept().await.map(Arrival)
    }
}

/// A peer that has called and proved nothing yet.
pub struct Arrival(quinn::Incoming);

impl Arrival {
    pub fn address(&self) -> SocketAddr {
        self.0.remote_address()
    }

    pub async fn establish(self) -> Result<Link, Error> {
        self.establish_as(PROTOCOL_VERSION).await
    }

    /// As a release with that protocol `version` would.
    pub async fn establish_as(self, version: u32) -> Result<Link, Error> {
        let handshake = async {
            let connection = self.0.await.map_err(refusal)?;
            let (mut send, receive) = connection.accept_bi().await.map_err(refusal)?;
            exchange_versions(&mut send, receive, version).await?;
            Ok(Link::new(connection))
        };
        timeout(HANDSHAKE_TIMEOUT, handshake).await.map_err(|_| unreachable("the handshake was not completed"))?
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Generation, Step, StepId, Verdict};

    fn key(letter: &str) -> ClusterKey {
        ClusterKey::new(&letter.repeat(32)).unwrap()
    }

    async fn meet(server: &ClusterKey, client: &ClusterKey, version: u32) -> [Result<Link, Error>; 2] {
        let listener = Listener::bind("127.0.0.1:0".parse().unwrap(), server).unwrap();
        let address = listener.address().to_string();
        let accept = async { listener.accept().await.unwrap().establish().await };
        tokio::join!(accept, Link::dial_as(&address, client, version)).into()
    }

    #[tokio::test]
    async fn messages_cross_in_order_both_ways() {
        let [server, client] = meet(&key("a"), &key("a"), PROTOCOL_VERSION).await.map(Result::unwrap);
        let purpose = Purpose::Steps(Generation { incarnation: 5, plan: 1 });
        let (mut steps_out, mut verdicts_in) = client.open::<Step, Verdict>(purpose).await.unwrap();
        let (seen, channel) = server.accept().await.unwrap();
        assert_eq!(seen, purpose);
        let (mut verdicts_out, mut steps_in) = channel.split::<Verdict, Step>();
        let steps = [1 << 20, 0, 3].map(|size| Step { activations: vec![0.5; size], ..Step::default() });
        for step in &steps {
            let (sent, received) = tokio::join!(steps_out.send(step), steps_in.receive());
            assert_eq!(&sent.and(received).unwrap(), step);
        }
        verdicts_out.send(&Verdict { step: StepId(9), ..Verdict::default() }).await.unwrap();
        assert_eq!(verdicts_in.receive().await.unwrap().step, StepId(9));
    }

    #[tokio::test]
    async fn a_channel_has_many_stream_windows_in_flight_and_keeps_their_order() {
        let [server, client] = meet(&key("a"), &key("a"), PROTOCOL_VERSION).await.map(Result::unwrap);
        let mut sender = client.open::<Vec<u32>, ()>(Purpose::Weights).await.unwrap().0;
        let mut receiver = server.accept().await.unwrap().1.split::<(), Vec<u32>>().1;
        // Each message is sent whole before any of it is read, and the second goes round all the lanes.
        for first in [0, 7] {
            let message: Vec<u32> = (first..).take(3 << 20).collect();
            timeout(Duration::from_secs(60), sender.send(&message)).await.unwrap().unwrap();
            assert!(receiver.receive().await.unwrap() == message);
        }
        sender.finish().await;
        assert!(matches!(receiver.receive().await, Err(Error::Closed(_))));
    }

    #[tokio::test]
    async fn more_channels_than_may_be_open_at_once_each_get_their_own_replies() {
        let [server, client] = meet(&key("a"), &key("a"), PROTOCOL_VERSION).await.map(Result::unwrap);
        tokio::spawn(async move {
            while let Ok((_, channel)) = server.accept().await {
                tokio::spawn(channel.echo());
            }
        });
        let ask = async |number: u8| {
            let (mut there, mut back) = client.open::<u8, u8>(Purpose::Echo).await.unwrap();
            there.send(&number).await.unwrap();
            assert_eq!(back.receive().await.unwrap(), number);
        };
        futures_util::future::join_all((0..100).map(ask)).await;
    }

    #[tokio::test]
    async fn both_sides_name_a_wrong_key() {
        for side in meet(&key("a"), &key("b"), PROTOCOL_VERSION).await {
            assert!(matches!(side, Err(Error::WrongKey)), "{:?}", side.err());
        }
    }

    #[tokio::test]
    async fn a_client_that_trusts_the_server_must_still_prove_the_key() {
        let impostor = ClusterKey::derive(&"a".repeat(32), &"b".repeat(32)).unwrap();
        let [server, client] = meet(&key("a"), &impostor, PROTOCOL_VERSION).await;
        assert!(matches!(server, Err(Error::WrongKey)), "{:?}", server.err());
        assert!(client.is_err());
    }

    #[tokio::test]
    async fn both_sides_name_a_wrong_version() {
        let [server, client] = meet(&key("a"), &key("a"), 99).await;
        assert!(matches!(server, Err(Error::WrongVersion { ours: PROTOCOL_VERSION, theirs: 99 })));
        assert!(matches!(client, Err(Error::WrongVersion { ours: 99, theirs: PROTOCOL_VERSION })));
    }

    #[test]
    fn a_short_key_is_refused() {
        assert!(matches!(ClusterKey::new(&"é".repeat(31)), Err(Error::ShortKey(31))));
    }
}

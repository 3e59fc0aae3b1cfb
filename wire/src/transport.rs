//! UDP sockets and QUIC settings, tuned for bursts of activations after idle time.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use quinn::congestion::CubicConfig;
use quinn::{Endpoint, EndpointConfig, MtuDiscoveryConfig, ServerConfig, TokioRuntime, TransportConfig, VarInt};
use socket2::{Domain, Socket, Type};

use crate::ClusterKey;

/// What is asked of the kernel, which grants at most `net.core.rmem_max` and `wmem_max`.
const SOCKET_BUFFER_BYTES: usize = 8 << 20;

/// quinn hands the kernel up to ten datagrams in one buffer of at most 64 KiB, so larger ones would cost that offload.
const MAX_DATAGRAM_BYTES: u16 = 6400;

const STREAM_WINDOW_BYTES: u32 = 32 << 20;
pub(crate) const KEEP_ALIVE: Duration = Duration::from_secs(1);

/// A peer that is silent for this long is gone. Stages use it to notice a dead coordinator.
const IDLE_TIMEOUT_MS: u32 = 10_000;

fn socket(domain: Domain) -> io::Result<Socket> {
    let socket = Socket::new(domain, Type::DGRAM, None)?;
    // Some systems refuse a size over their cap instead of clamping it; the window follows what was granted.
    _ = socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES);
    _ = socket.set_send_buffer_size(SOCKET_BUFFER_BYTES);
    Ok(socket)
}

/// The smaller of the two buffers that a link gets on this host.
pub fn socket_buffer_bytes() -> io::Result<u64> {
    let socket = socket(Domain::IPV4)?;
    let granted = socket.recv_buffer_size()?.min(socket.send_buffer_size()?) as u64;
    // Linux reports twice the size, the other half being for its own books.
    Ok(if cfg!(target_os = "linux") { granted / 2 } else { granted })
}

/// An endpoint on `address`, which accepts connections if given a key, and the settings for its connections.
pub(crate) fn bind(address: SocketAddr, accept: Option<&ClusterKey>) -> io::Result<(Endpoint, Arc<TransportConfig>)> {
    let socket = socket(Domain::for_address(address))?;
    socket.bind(&address.into())?;
    let transport = Arc::new(settings(socket.recv_buffer_size()?));

    let server = accept.map(|key| {
        let mut server = ServerConfig::with_crypto(key.server.clone());
        server.transport_config(transport.clone());
        server
    });
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(MAX_DATAGRAM_BYTES).map_err(io::Error::other)?;
    Ok((Endpoint::new(config, server, socket.into(), Arc::new(TokioRuntime))?, transport))
}

fn settings(granted_buffer_bytes: usize) -> TransportConfig {
    // Slow start would spread a first burst over many round trips, but a burst that overflows the receiver's buffer is
    // worse. The kernel charges about twice a datagram's size, and the peer is assumed to have the same cap.
    let mut congestion = CubicConfig::default();
    congestion.initial_window((granted_buffer_bytes / 4).max(4 * usize::from(MAX_DATAGRAM_BYTES)) as u64);
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(MAX_DATAGRAM_BYTES);

    let mut transport = TransportConfig::default();
    transport
        .congestion_controller_factory(Arc::new(congestion))
        .mtu_discovery_config(Some(discovery))
        .initial_rtt(Duration::from_millis(50))
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        .send_window(STREAM_WINDOW_BYTES.into())
        .max_concurrent_bidi_streams(32u32.into())
        .max_concurrent_uni_streams(0u32.into())
        .datagram_receive_buffer_size(None)
        .keep_alive_interval(Some(KEEP_ALIVE))
        .max_idle_timeout(Some(VarInt::from_u32(IDLE_TIMEOUT_MS).into()));
    transport
}

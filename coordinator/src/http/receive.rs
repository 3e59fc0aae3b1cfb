//! The middleware that reads a request's body through the `intake`, and waits for its turn to be parsed.

use std::future::poll_fn;
use std::pin::pin;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use tokio::task::block_in_place;

use super::error::ApiError;
use super::json_size::JsonSize;
use super::{Api, Shared, routes};
use crate::engine::lanes::SMALL_BYTES;
use crate::engine::quota::Lease;
use crate::engine::request::Caller;

/// The estimate of a parsed request's memory is cut to this, so that any body within the limits fits an idle server.
const MOST_PARSED_BYTES: usize = 128 << 20;

/// A parsed request of up to this size is not counted, so that it gets in however much the large ones hold.
const FREE_PARSED_BYTES: usize = 1 << 20;

/// Stands between the guard and every route that takes a body.
pub(super) async fn take_in(State(api): Shared, request: Request, next: Next) -> Result<Response, ApiError> {
    if request.method() != Method::POST {
        return Ok(next.run(request).await);
    }
    let (mut head, body) = request.into_parts();
    let mut caller = head.extensions.remove::<Caller>().unwrap_or_default();
    let (bytes, lease, leases) = api.intake.receive(caller.client, body).await?;
    let is_large = bytes.len() > SMALL_BYTES;
    let size = if is_large { block_in_place(|| JsonSize::of(&bytes)) } else { JsonSize::of(&bytes) };
    await_turn(&api, &mut caller, &size, lease).await?;

    let ticket = caller.ticket.clone();
    let generates = routes::generates(head.uri.path());
    head.extensions.insert(caller);
    head.extensions.insert(leases.clone());
    // Reading a large body, or writing a reply of tokens or vectors, must not hold up the streams of this thread.
    let mut handler = pin!(next.run(Request::from_parts(head, bytes.into())));
    let response = poll_fn(|context| match !generates || (is_large && !ticket.is_spent()) {
        true => block_in_place(|| handler.as_mut().poll(context)),
        false => handler.as_mut().poll(context),
    });
    Ok(api.intake.send(response.await, leases))
}

/// Waits until the body may be parsed, and leaves with the caller what that takes.
async fn await_turn(api: &Api, caller: &mut Caller, size: &JsonSize, mut memory: Lease) -> Result<(), ApiError> {
    size.check().map_err(|problem| ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, problem))?;
    let permit = api.engine()?.lanes.enter(caller.client, &caller.ticket, size.work()).await;
    caller.ticket.replace(Some(permit));
    memory.grow_to(size.memory().saturating_sub(FREE_PARSED_BYTES).min(MOST_PARSED_BYTES))?;
    caller._memory = Some(memory.into());
    Ok(())
}

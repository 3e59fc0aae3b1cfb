//! What operators see, and its routes: Prometheus metrics, their discovery, the live state and the page that draws it.
//!
//! The trace of each `step` goes into the `record`. A `survey` of that gives a `view`, only when someone asks.

mod bottleneck;
mod catalog;
pub(crate) mod count;
mod discovery;
mod page;
mod record;
mod step;
mod survey;
pub mod view;

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{Query, State};
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use baton_wire::{Finding, Question};
pub(crate) use catalog::label;
pub(crate) use record::{Record, Route};
use serde_json::Value;
pub(crate) use step::StepTrace;
use view::View;
pub(crate) use view::{Level, Occupancy};

use crate::StageStatus;
use crate::http::Api;

const PROMETHEUS_TEXT: [(HeaderName, &str); 1] = [(header::CONTENT_TYPE, "text/plain; version=0.0.4")];

type Shared = State<Arc<Api>>;

/// It installs the process's metrics recorder, so it can be called only once.
pub(crate) fn routes() -> std::io::Result<Router<Arc<Api>>> {
    let handle = catalog::install()?;
    let metrics = move |State(api): Shared| async move {
        catalog::refresh(&api.name, api.engine.get());
        (PROMETHEUS_TEXT, handle.render())
    };
    Ok(Router::new()
        .route("/", get(page::serve))
        .route("/cluster/status", get(status))
        .route("/metrics", get(metrics))
        .route("/metrics/targets", get(targets))
        .route("/metrics/stage", get(stage_metrics)))
}

fn stages(api: &Api) -> impl Iterator<Item = StageStatus> + use<> {
    let status = api.engine.get().map(|engine| engine.status()).unwrap_or_default();
    status.stages.into_iter().chain(status.spares)
}

async fn status(State(api): Shared) -> impl IntoResponse {
    ([(header::CACHE_CONTROL, "no-store")], Json(View::new(&api.name, api.engine.get())))
}

async fn targets(State(api): Shared, headers: HeaderMap) -> Result<Json<Vec<Value>>, (StatusCode, &'static str)> {
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
    let host = host.ok_or((StatusCode::BAD_REQUEST, "a Host header is needed"))?;
    Ok(Json(stages(&api).map(|stage| discovery::target(&stage, &api.name, host)).collect()))
}

/// Asks over the link that the coordinator already has, so no address that a client gives is ever dialled.
async fn stage_metrics(State(api): Shared, Query(query): Query<HashMap<String, String>>) -> Response {
    let Some(stage) = stages(&api).find(|stage| query.get("address") == Some(&stage.address)) else {
        return (StatusCode::NOT_FOUND, "`address` must be that of a stage in /cluster").into_response();
    };
    match async { stage.vitals.link?.ask(&Question::Metrics).await.ok() }.await {
        Some(Finding::Metrics(text)) => (PROMETHEUS_TEXT, text).into_response(),
        _ => (StatusCode::BAD_GATEWAY, "the stage can't be reached").into_response(),
    }
}

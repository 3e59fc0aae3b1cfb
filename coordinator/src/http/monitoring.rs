//! The routes for operators: Prometheus metrics, their discovery, the live state and the page that draws it.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{Query, State};
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use baton_wire::{Finding, Question};
use serde_json::Value;

use super::{Api, Shared};
use crate::cluster::StageStatus;
use crate::engine::Engine;
use crate::monitor::view::View;
use crate::monitor::{catalog, discovery, page};

const PROMETHEUS_TEXT: [(HeaderName, &str); 1] = [(header::CONTENT_TYPE, "text/plain; version=0.0.4")];

/// It installs the process's metrics recorder, so it can be called only once.
pub fn router() -> std::io::Result<Router<Arc<Api>>> {
    let handle = catalog::install()?;
    let metrics = move |State(api): Shared| async move {
        catalog::refresh(&api.name, api.engine.get().map(Engine::observe));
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
    ([(header::CACHE_CONTROL, "no-store")], Json(View::new(&api.name, api.engine.get().map(Engine::observe))))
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
    match async { stage.health.link?.ask(&Question::Metrics).await.ok() }.await {
        Some(Finding::Metrics(text)) => (PROMETHEUS_TEXT, text).into_response(),
        _ => (StatusCode::BAD_GATEWAY, "the stage can't be reached").into_response(),
    }
}

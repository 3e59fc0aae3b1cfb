// The overview of models and replicas, in which one of each is chosen. A lone pipeline has none.

/** It is kept in the address, so that a reload or a link shows the same. */
function chosen() {
  const given = new URLSearchParams(location.hash.slice(1));
  const isValid = ([name, value]) => name === "model" || (name === "replica" && /^\d{1,6}$/.test(value));
  return new URLSearchParams([...new Map([...given].filter(isValid))]);
}

function choose(subject) {
  const query = String(new URLSearchParams(subject));
  history.replaceState(null, "", query ? `#${query}` : location.pathname + location.search);
}

const isFleet = (view) => view.models.length > 1 || view.replicas.length > 1;

/** A card that is one button. Its key keeps it in place through a refresh, with the keyboard's focus. */
function choiceCard(kind, id, name, isShown, { ready, reason, running, waiting, kv_usage }, details) {
  const button = html("button", { type: "button", "data-key": id, name: kind, value: id, "aria-pressed": isShown }, name);
  const state = html("span", { class: `pill ${ready ? "ready" : "waiting"}` }, ready ? "ready" : "not ready");
  return html(
    "li",
    { class: `choice${isShown ? " shown" : ""}`, "data-key": id },
    html("div", { class: "row", "data-key": id }, button, state),
    reason && html("p", { class: "reason" }, reason),
    caption(`${running} running, ${waiting} waiting`, `KV cache ${percent(kv_usage)}`),
    bar("busy", kv_usage),
    details,
  );
}

function modelCard(view, model) {
  const aliases = model.aliases.length ? `also ${model.aliases.join(", ")}` : "";
  const details = caption(`${model.ready_replicas} of ${counted(model.replicas, "replica")} ready`, aliases);
  return choiceCard("model", model.name, model.name, model.name === view.model, model, details);
}

function stageLine(stage) {
  const [first, end] = stage.layers;
  const state = stage.state === "serving" ? `busy ${percent(stage.busy)}` : html("span", { class: `pill ${stage.state}` }, stage.state);
  const where = html("span", {}, `${stage.address} · layers ${first}–${end - 1}`);
  return html("li", { class: "row quiet" }, where, slowMark(stage), html("span", {}, state));
}

function replicaCard(view, replica) {
  const details = [caption(`plan ${replica.generation}`, `${replica.routed} sent here`), html("ol", {}, replica.stages.map(stageLine))];
  return choiceCard("replica", replica.index, `replica ${replica.index}`, replica.index === view.replica, replica, details);
}

function drawRole(view) {
  const { in_charge, draining, release, peers } = view.coordinator;
  // There are no models while the first is being fetched, and no role either.
  byId("role").hidden = !view.models.length || (in_charge && !peers.length && !isFleet(view));
  const others = peers.filter((theirs) => theirs !== release);
  const links = peers.length ? `linked to ${counted(peers.length, "other coordinator")}` : "linked to no other coordinator";
  const kind = draining || !(in_charge || peers.length) ? " waiting" : "";
  show(byId("role"), [
    html("span", { class: `pill${kind}` }, `${in_charge ? "in charge" : "standby"}${draining ? ", shutting down" : ""}`),
    html("span", {}, ` ${links}${others.length ? ` (version ${[...new Set(others)].join(", ")})` : ""}`),
  ]);
}

function drawFleet(view) {
  const [hasModels, hasReplicas] = [view.models.length > 1, view.replicas.length > 1];
  [byId("models-box").hidden, byId("replicas-box").hidden] = [!hasModels, !isFleet(view)];
  show(byId("models"), hasModels ? view.models.map((model) => modelCard(view, model)) : []);
  show(byId("replicas"), isFleet(view) ? view.replicas.map((replica) => replicaCard(view, replica)) : []);
  const titles = {
    "replicas-title": hasModels ? `Replicas of ${view.model}` : "Replicas",
    "pipeline-title": hasReplicas ? `Pipeline of replica ${view.replica}` : "Pipeline",
    "try-title": hasModels ? `Try a prompt on ${view.model}` : "Try a prompt",
  };
  for (const [id, title] of Object.entries(titles)) show(byId(id), [new Text(title)]);
  byId("picture").hidden = !view.takes_images;
  drawRole(view);
}

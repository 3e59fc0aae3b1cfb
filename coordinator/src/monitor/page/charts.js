// The timeline of steps, and the charts of the last two minutes.

/** The least of 1, 2 or 5 times a power of ten that is at least `value`. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= value);
}

const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);

/** The newest steps, back to the last pause that would squeeze them out of sight. */
function lastBurst(steps, most) {
  const shown = steps.slice(-most);
  const follows = (step, index) => index > 0 && step.sent - shown[index - 1].returned > 10 * (step.returned - step.sent) + 50;
  return shown.slice(Math.max(0, shown.findLastIndex(follows)));
}

function visitMarks(step, visit, x, y, height) {
  const box = (kind, from, to, top, tall) =>
    svg("rect", { class: kind, x: x(from), width: Math.max(1.5, x(to) - x(from) - 0.5), y: top, height: tall });
  const parts = [["prefill", step.prefill_rows], ["decode", step.rows - step.prefill_rows - visit.void_rows], ["void", visit.void_rows]];
  let top = y;
  const boxes = parts.filter(([, rows]) => rows > 0).map(([kind, rows]) => {
    const tall = (height * rows) / step.rows;
    top += tall;
    return box(`${kind}${step.id % 2 ? " odd" : ""}`, visit.started, visit.finished, top - tall, tall);
  });
  const rows = parts.filter(([, rows]) => rows > 0).map(([kind, rows]) => `${rows} ${kind}`).join(", ");
  const times = `queued ${millis(visit.started - visit.received)}, computed in ${millis(visit.finished - visit.started)}`;
  const queued = x(visit.started) - x(visit.received) > 2 && box("queued", visit.received, visit.started, y - 4, 2);
  return svg("g", {}, svg("title", {}, `Step ${step.id}, rows: ${rows}; ${times}`), boxes, queued);
}

/** A chart that is hidden or squeezed is still drawn wider than its labels. */
const widthOf = (chart) => Math.max(chart.clientWidth, 120);

function drawTimeline(view) {
  const chart = byId("timeline");
  const steps = lastBurst(view.steps, Number(byId("zoom").value));
  const [width, lane, pitch] = [widthOf(chart), 22, 38];
  chart.setAttribute("height", steps.length ? pitch * view.stages.length + 12 : 40);
  if (!steps.length) return show(chart, [label(width / 2, 24, "middle", "No step has run on this plan yet.")]);

  const [start, end, left] = [steps[0].sent, steps.at(-1).returned, 56];
  const x = (time) => left + ((width - left) * (time - start)) / (end - start || 1);
  const y = (index) => 6 + pitch * index;
  const lanes = view.stages.map((stage, index) => svg(
    "g",
    {},
    svg("title", {}, stage.address),
    label(0, y(index) + 15, "start", `stage ${index + 1}`),
    svg("rect", { class: "bubble", x: left, y: y(index), width: width - left, height: lane, rx: 3 }),
  ));
  const hop = (from, to, index) =>
    svg("line", { class: "hop", x1: x(from.finished), y1: y(index) + lane, x2: x(to.received), y2: y(index + 1) });
  const marks = steps.flatMap((step) => step.visits.flatMap((visit, index) => [
    visitMarks(step, visit, x, y(index), lane),
    step.visits[index + 1] && hop(visit, step.visits[index + 1], index),
  ]));
  const interval = roundUp(((end - start || 1) * 90) / (width - left));
  // Each is centred on its time, so the last needs room for half of itself.
  const times = Array.from({ length: Math.ceil((end - start) / interval) }, (_, index) => index * interval);
  const ticks = times.filter((time) => x(start + time) < width - 32).map((time) =>
    label(x(start + time), y(view.stages.length) + 1, time ? "middle" : "start", `${+time.toFixed(3)} ms`));
  show(chart, [lanes, marks, ticks]);
}

/** Each series is a class and its values, one for each second. A missing value breaks the line. */
function drawChart(chart, series, ceiling) {
  const [width, height, left, top, bottom] = [widthOf(chart), 120, 40, 8, 102];
  const most = ceiling ?? 2 * roundUp(Math.max(1, ...series.flatMap(([, values]) => values)) / 2);
  const count = series[0][1].length;
  const x = (index) => left + ((width - left - 2) * index) / (count - 1);
  const y = (value) => bottom - ((bottom - top) * value) / most;
  const grid = [0, most / 2, most].flatMap((value) => [
    svg("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
    label(left - 6, y(value) + 4, "end", value >= 1e4 ? `${value / 1000}k` : `${value}`),
  ]);
  const lines = series.flatMap(([kind, values]) => {
    const runs = [[]];
    values.forEach((value, index) => (value == null ? runs.push([]) : runs.at(-1).push([x(index), y(value)])));
    return runs.filter((run) => run.length).map((run) => run.length > 1
      ? svg("polyline", { class: kind, points: run.join(" ") })
      : svg("circle", { class: kind, cx: run[0][0], cy: run[0][1], r: 2 }));
  });
  chart.setAttribute("height", height);
  show(chart, [grid, lines, label(left, height - 4, "start", "2 min ago"), label(width, height - 4, "end", "now")]);
}

function drawCharts({ history }) {
  const of = (name) => history.map((second) => second[name]);
  drawChart(byId("throughput"), [["prefill", of("prefill_per_second")], ["decode", of("generated_per_second")]]);
  drawChart(byId("first-token"), [["prefill", of("first_token_ms")]]);
  drawChart(byId("between"), [["decode", of("inter_token_ms")]]);
  drawChart(byId("acceptance"), [["decode", of("acceptance").map((share) => share && 100 * share)]], 100);
}

// Building elements, writing numbers and asking the server. Strings only ever become text nodes.

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Leaves what hasn't changed alone, so that selected text and tooltips survive a refresh. */
function show(parent, children) {
  children = children.flat().filter(Boolean);
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (child.dataset?.key !== undefined && child.dataset.key === old.dataset?.key) update(old, child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

/** An element with a `data-key` is changed where it stands, so that focus and a click in progress survive too. */
function update(old, fresh) {
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  show(old, [...fresh.childNodes]);
}

const NONE = "–";
const number = (value) => (value == null ? NONE : value.toFixed(value >= 100 || !value ? 0 : value >= 1 ? 1 : 2));
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => (share == null ? NONE : `${Math.round(100 * share)}%`);
const millis = (time) => (time == null ? NONE : time >= 1000 ? `${number(time / 1000)} s` : `${number(time)} ms`);

function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${number(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** What a reply that failed has to say, whether it is Baton's or that of a proxy in between. */
async function problemOf(reply) {
  const message = (await reply.json().catch(() => null))?.error?.message;
  return message ?? `the server answered with status ${reply.status}`;
}

/** The browser's own errors speak of fetches, signals and JSON. */
function explain(error) {
  const known = { TimeoutError: "no answer came in time", TypeError: "the connection failed", SyntaxError: "the reply is not Baton's" };
  return known[error.name] ?? error.message;
}

/** Paths are relative, so that the page also works under a proxy's prefix. */
function ask(path, options = {}) {
  const key = sessionStorage.getItem("baton-key");
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  return fetch(path, { ...options, headers });
}

// The box to try a prompt in.

/** Stops the answer that is streaming, if one is. */
let stopper = null;

/** The data of each server-sent event. */
async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice("data: ".length));
  }
}

/** A camera's picture would be too large for a request, and no model looks at more than this. */
const LONGEST_SIDE = 2048;

/** The part of a message for an image file. */
async function imagePart(file) {
  const bitmap = await createImageBitmap(file).catch(() => Promise.reject(new Error("that file is not a picture")));
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((length) => Math.ceil(length * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return { type: "image_url", image_url: { url: canvas.toDataURL("image/jpeg", 0.9) } };
}

/** Returns a line about the answer. */
async function streamAnswer({ model, can_chat: canChat, takes_images: takesImages }, signal) {
  const [text, answer, start] = [byId("prompt").value, byId("answer"), performance.now()];
  const file = takesImages && byId("picture").files[0];
  const content = file ? [await imagePart(file), { type: "text", text }] : text;
  const body = JSON.stringify({
    model,
    ...(canChat ? { messages: [{ role: "user", content }] } : { prompt: text }),
    max_tokens: byId("max-tokens").valueAsNumber,
    temperature: 0.3,
    stream: true,
    stream_options: { include_usage: true },
  });
  const headers = { "content-type": "application/json" };
  const reply = await ask(canChat ? "v1/chat/completions" : "v1/completions", { method: "POST", headers, body, signal });
  if (!reply.ok) throw new Error(await problemOf(reply));
  let [first, tokens] = [null, 0];
  for await (const data of eventsOf(reply)) {
    if (data === "[DONE]") return `${counted(tokens, "token")} in ${millis(performance.now() - start)}, the first after ${millis(first)}`;
    const { error, choices, usage } = JSON.parse(data);
    if (error) throw new Error(error.message);
    const { text, delta } = choices[0] ?? {};
    first ??= performance.now() - start;
    tokens = usage?.completion_tokens ?? tokens;
    answer.append(text ?? delta?.content ?? delta?.reasoning_content ?? "");
    answer.scrollTop = answer.scrollHeight;
  }
  throw new Error("the answer was cut off");
}

async function tryPrompt(view) {
  if (stopper) return stopper.abort();
  const [send, outcome] = [byId("send"), byId("outcome")];
  stopper = new AbortController();
  [send.textContent, outcome.textContent, byId("answer").textContent] = ["Stop", "", ""];
  // Stop must work whatever the boxes hold by then.
  send.formNoValidate = true;
  outcome.classList.remove("failed");
  try {
    outcome.textContent = await streamAnswer(view, stopper.signal);
  } catch (error) {
    outcome.textContent = stopper.signal.aborted ? "stopped" : explain(error);
    outcome.classList.toggle("failed", !stopper.signal.aborted);
  }
  [stopper, send.textContent, send.formNoValidate] = [null, "Send", false];
}

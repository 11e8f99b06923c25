// Text from the model, the user and the server reaches the page only through `textContent`.

const $ = (id) => document.getElementById(id);

let messages = []; // as the server wants them
let attached = []; // data URLs that go with the next message
let running = null; // the AbortController of the answer being written

function add(parent, tag, properties) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

function setAttached(urls) {
  attached = urls;
  $("attached").replaceChildren();
  urls.forEach((src, index) => {
    const onclick = () => setAttached(attached.filter((_, other) => other !== index));
    const button = add($("attached"), "button", { type: "button", title: "Remove this picture", onclick });
    add(button, "img", { src, alt: `Picture ${index + 1}` });
  });
}

async function attach(files) {
  showError("");
  for (const file of [...files]) {
    const reader = new FileReader();
    if (!file.type || file.type.startsWith("image/")) {
      await new Promise((resolve) => Object.assign(reader, { onloadend: resolve }).readAsDataURL(file));
    }
    if (reader.result) setAttached([...attached, reader.result]);
    else showError(`${file.name} is not a picture.`);
  }
  $("text").focus();
}

async function call(route, options = {}) {
  const key = $("key").value.trim();
  if (/[^!-~]/.test(key)) throw new Error("That is not this server's API key.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(`v1/${route}`, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    $("key").hidden = false;
    throw new Error(key ? "That is not this server's API key." : "This server needs its API key. Enter it at the top of the page.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

function describe(error) {
  return error instanceof TypeError ? "The server cannot be reached. Check that it is running." : error.message;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the answer did.");
}

function figures(timings, firstTokenMs) {
  const seconds = (ms) => `${(ms / 1000).toFixed(1)} s`;
  const rate = (perSecond) => (perSecond ? ` at ${perSecond.toFixed(1)}/s` : "");
  const cached = timings.cache_n ? ` (${timings.cache_n} more cached)` : "";
  return [
    firstTokenMs && `first token ${seconds(firstTokenMs)}`,
    timings.encode_ms && `pictures ${seconds(timings.encode_ms)}`,
    `prompt ${timings.prompt_n} tokens${rate(timings.prompt_per_second)}${cached}`,
    `answer ${timings.predicted_n} tokens${rate(timings.predicted_per_second)}`,
  ].filter(Boolean).join(" · ");
}

// Follows a growing answer, unless the reader has scrolled up.
function keepingEndInView(change) {
  const view = $("scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 60;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

async function showTurn(text, urls) {
  const user = add($("chat"), "div", { className: "user" });
  const pictures = add(user, "div", { className: "pictures" });
  const shown = urls.map((src, index) => add(pictures, "img", { src, alt: `Picture ${index + 1}` }));
  add(user, "div", { className: "text", dir: "auto", textContent: text });
  const assistant = add($("chat"), "div", { className: "assistant" });
  const reasoning = add(assistant, "details", { hidden: true });
  add(reasoning, "summary", { textContent: "Reasoning" });
  const answer = add(assistant, "div", { className: "text", dir: "auto" });
  const note = add(assistant, "div", { className: "note", textContent: "Reading…" });
  await Promise.allSettled(shown.map((picture) => picture.decode()));
  $("scroller").scrollTop = $("scroller").scrollHeight;
  return { user, assistant, reasoning, answer, note };
}

async function ask(text, urls) {
  // Pictures come first, so that another question about them starts with what the server has already read.
  const content = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const [question, history, controller] = [{ role: "user", content }, messages, new AbortController()];
  setRunning(controller);
  const { user, assistant, reasoning, answer, note } = await showTurn(text, urls);
  const began = performance.now();
  let firstTokenMs = 0;
  let failure = null;
  try {
    const body = JSON.stringify({ messages: [...history, question], stream: true });
    const response = await call("chat/completions", { method: "POST", body, signal: controller.signal });
    for await (const { choices: [choice], timings, warnings = [] } of chunksOf(response)) {
      keepingEndInView(() => {
        if (choice.delta.reasoning_content) {
          firstTokenMs ||= performance.now() - began;
          Object.assign(reasoning, { hidden: false }).append(choice.delta.reasoning_content);
          note.textContent = "Thinking…";
        }
        if (choice.delta.content) {
          firstTokenMs ||= performance.now() - began;
          answer.append(choice.delta.content);
          note.textContent = "Writing…";
        }
        const cause = choice.finish_cause === "loop" ? "Stopped because it repeated itself" : "Cut off at the length limit";
        const cut = choice.finish_reason === "length" ? `${cause} · ` : "";
        if (timings) note.textContent = cut + figures(timings, firstTokenMs);
        for (const warning of warnings) add(assistant, "div", { className: "note failed", textContent: warning });
      });
    }
  } catch (error) {
    failure = controller.signal.aborted ? "" : describe(error);
  }
  if (history !== messages) return; // a new chat has begun
  setRunning(null);
  if (failure !== null && !answer.textContent) {
    // Nothing was said, so the question goes back to be changed or sent again.
    user.remove();
    assistant.remove();
    $("text").value = [text, $("text").value].filter(Boolean).join("\n");
    setAttached([...urls, ...attached]);
    return showError(failure);
  }
  if (failure !== null) Object.assign(note, { textContent: failure || "Stopped", className: failure ? "note failed" : "note" });
  messages.push(question, { role: "assistant", content: answer.textContent });
}

async function showModel() {
  try {
    $("model").textContent = (await (await call("models")).json()).data[0].id;
    showError("");
  } catch (error) {
    showError(describe(error));
  }
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const [text, urls] = [$("text").value, attached];
  if (running || !(text.trim() || urls.length)) return;
  $("text").value = "";
  setAttached([]);
  showError("");
  $("text").focus();
  ask(text, urls);
};
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("stop").onclick = (event) => {
  if (event.detail < 2) running?.abort(); // it takes Send's place, and would get the second half of a double click
};
$("new").onclick = () => {
  running?.abort();
  setRunning(null);
  messages = [];
  $("chat").replaceChildren();
  setAttached([]);
  showError("");
  $("text").focus();
};
$("key").onchange = showModel;
$("attach").onclick = () => $("files").click();
$("files").onchange = () => attach($("files").files).then(() => ($("files").value = ""));

document.addEventListener("paste", (event) => {
  if (!event.clipboardData.files.length) return;
  if (!event.clipboardData.getData("text/plain")) event.preventDefault(); // office programs copy text with a picture of it
  attach(event.clipboardData.files);
});
for (const name of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", name === "dragover");
    if (name === "drop") attach(event.dataTransfer.files);
  });
}
showModel();

// Calls the server, and turns its errors into advice that works on the page.

const TOO_MUCH = "Start a new chat, or send a shorter text, fewer files or fewer pages.";
const ADVICE = {
  context_length_exceeded: `This is more than the model can read at once. ${TOO_MUCH}`,
  out_of_memory: `The server has too little memory for this. ${TOO_MUCH}`,
  too_many_pictures: `This chat has more pictures and pages than the server takes. ${TOO_MUCH}`,
  too_large: `This chat's files are larger than the server takes. ${TOO_MUCH}`,
  queue_full: "The server is busy. Try again in a moment.",
  invalid_api_key: "The server needs its API key.",
};

// The server will not take this request as it is, so asking again cannot help.
export class Refusal extends Error {}

// The page listens for "denied" here, to ask for the API key.
export const events = new EventTarget();

// A tab keeps its key across reloads. Where the browser allows no storage, a reload forgets it.
let key = "";
try { key = sessionStorage.getItem("key") ?? ""; } catch {}
export function useKey(given) {
  key = given.trim();
  try { sessionStorage.setItem("key", key); } catch {}
}

let about = { model: "", max_body: Infinity, sees: true };

// The server's messages are "cause; remedy". A remedy that names a flag is for whoever runs the server.
export const withoutFlags = (message) => message.replace(/[;,] ([^;,]* )?--[a-z].*/s, "");

function errorOf({ code, message }, status) {
  const isFinal = status === 400 || status === 413;
  return new (isFinal ? Refusal : Error)(ADVICE[code] ?? withoutFlags(message));
}

async function call(route, fields, signal) {
  const body = fields && new Blob([JSON.stringify(fields)], { type: "application/json" });
  // A server that refuses a body midway closes the connection, and the browser would report only that.
  if (body?.size > about.max_body) throw new Refusal(ADVICE.too_large);
  const headers = { Authorization: `Bearer ${key.replace(/[^!-~]/g, "?")}` };
  const response = await fetch(route, { method: body ? "POST" : "GET", body, headers, signal }).catch(() => {
    throw new Error("The server cannot be reached. Check that it is running.");
  });
  if (response.ok) return response;
  if (response.status === 401) events.dispatchEvent(new CustomEvent("denied", { detail: Boolean(key) }));
  const { error } = await response.json().catch(() => ({}));
  throw errorOf(error ?? { message: `The server answered with status ${response.status}.` }, response.status);
}

export async function connect() {
  about = await (await call("page/about")).json();
  return about;
}

export async function htmlOf(text, signal) {
  return (await (await call("page/markdown", { text }, signal)).json()).html;
}

// Returns a file's kind, its count of pages and any preview, or throws if the model cannot read it.
async function described({ name, url }, pages) {
  return (await call("page/file", { name, url, pages: pages || null })).json();
}

const choices = new WeakMap(); // for each file, what the server has said of its choices of pages

// Returns the `preview` and `size` of the first chosen page, or the `fault` of the choice. Without a server, neither.
export async function chosenPages(file, pages) {
  if (!pages) return file;
  if (!choices.has(file)) choices.set(file, new Map());
  const known = choices.get(file);
  const failed = (error) => (error instanceof Refusal ? { fault: error.message } : (known.delete(pages), {}));
  if (!known.has(pages)) known.set(pages, described(file, pages).catch(failed));
  return known.get(pages);
}

// Reads a file that the user chose, and has the server check it.
export async function checkedFile(blob) {
  const name = blob.name || "file";
  const limit = (about.max_body * 3) / 4; // as base64, a file grows by a third
  if (blob.size > limit) throw new Error(`${name} is above the ${(limit / 2 ** 20).toFixed(1)} MiB that the server takes.`);
  if (!about.sees) throw new Error(`${name} cannot be added, because this model reads only text.`);
  const reader = new FileReader();
  await new Promise((resolve) => Object.assign(reader, { onloadend: resolve }).readAsDataURL(blob));
  if (!reader.result) throw new Error(`${name} cannot be read. If it is a folder, add the files in it.`);
  const file = { name, url: reader.result };
  const facts = await described(file).catch((error) => {
    const isText = error instanceof Refusal && blob.type.startsWith("text/");
    throw isText ? new Error(`${name} is a text file. Paste its text into your message.`) : error;
  });
  return { ...file, ...facts };
}

// Yields the chunks of an answer. One that does not reach its end throws.
export async function* chunksOf(messages, signal) {
  const response = await call("v1/chat/completions", { messages, stream: true, return_progress: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read().catch(() => ({ done: true }))).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw errorOf(chunk.error, chunk.error.type === "invalid_request_error" ? 400 : 500);
      yield chunk;
    }
  }
  throw new Error("The connection to the server was lost.");
}

// Keeps chats in the browser's IndexedDB. The server stores nothing.
//
// A message is { text, files: [{ id, pages }] }, and a turn is a message with its `answer`. Drafts and the files'
// contents have stores of their own, so that a keystroke rewrites neither the turns nor a picture.

// "failed" comes when the browser will not store something, and "changed" when another tab has saved a chat.
export const events = new EventTarget();
const tabs = new BroadcastChannel("chats");
tabs.onmessage = ({ data }) => events.dispatchEvent(new CustomEvent("changed", { detail: data }));

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

let database = null;
const opened = new Promise((resolve) => {
  const request = indexedDB.open("qvl", 1);
  request.onupgradeneeded = () => ["chats", "drafts", "files"].forEach((name) => request.result.createObjectStore(name));
  request.onsuccess = () => resolve((database = request.result));
  request.onerror = resolve;
}).catch(() => {});

// Runs one request and returns its result. A write starts at once, so that it outlasts a page that is being left.
function inStore(name, mode, makeRequest) {
  return new Promise((resolve, reject) => {
    const transaction = database.transaction(name, mode);
    const request = makeRequest(transaction.objectStore(name));
    Object.assign(transaction, { oncomplete: () => resolve(request.result), onabort: reject });
    if (mode === "readwrite") transaction.commit(); // Chromium would end a committed read before a large value came
  }).catch(() => void events.dispatchEvent(new Event("failed")));
}
const read = (name, makeRequest) => inStore(name, "readonly", makeRequest);
const write = (name, makeRequest) => inStore(name, "readwrite", makeRequest);
const filesOf = (id) => IDBKeyRange.bound([id], [id, []]);

export async function listChats() {
  const chats = (await read("chats", (store) => store.getAll())) ?? [];
  return chats.sort((one, other) => other.saved - one.saved);
}

export async function deleteChat(id) {
  const keys = { chats: id, drafts: id, files: filesOf(id) };
  await Promise.all(Object.entries(keys).map(([name, key]) => write(name, (store) => store.delete(key))));
  tabs.postMessage(id);
}

export class Chat {
  turns = [];
  draft = { text: "", files: [] };
  files = new Map(); // by id: { name, url, kind, count, size, preview }

  static async open(id) {
    await opened;
    const chat = Object.assign(new Chat(), { id });
    chat.draft = (await read("drafts", (store) => store.get(id))) ?? chat.draft;
    await chat.load();
    return chat;
  }

  async load() {
    const turns = (await read("chats", (store) => store.get(this.id)))?.turns ?? [];
    // An answer that was saved while it was being written has lost its page.
    for (const { answer } of turns.filter((turn) => turn.answer.state === "running")) {
      Object.assign(answer, { state: "incomplete", note: "The page was left before it ended, or another tab has it." });
    }
    if ([...turns, this.draft].some((message) => message.files.some(({ id }) => !this.files.has(id)))) {
      for (const file of (await read("files", (store) => store.getAll(filesOf(this.id)))) ?? []) this.files.set(file.id, file);
    }
    for (const message of [...turns, this.draft]) message.files = message.files.filter(({ id }) => this.files.has(id));
    this.turns = turns;
  }

  get title() {
    const { text, files } = this.turns[0] ?? this.draft;
    return [...files.map(({ id }) => this.files.get(id).name), text.trim()].filter(Boolean).join(" · ").slice(0, 200);
  }

  async save() {
    const { id, title, turns } = this;
    await write("chats", (store) => (title ? store.put({ id, title, turns, saved: Date.now() }, id) : store.delete(id)));
    tabs.postMessage(id);
  }

  saveDraft() {
    write("drafts", (store) => store.put(this.draft, this.id));
    if (!this.turns.length) this.save(); // a chat that has only a draft is listed too
  }

  // Keeps a file, and returns what a message refers to it by.
  addFile(file) {
    const id = newId();
    this.files.set(id, { ...file, id });
    write("files", (store) => store.put(this.files.get(id), [this.id, id]));
    return { id, pages: "" };
  }

  // Returns the turns as the model gets them. A refused question is left out, and so is an answer that broke off.
  get messages() {
    return this.turns.flatMap(({ text, files, answer }) => {
      if (answer.state === "refused") return [];
      // Files come first, so that another question about them starts with what the server has already read.
      const parts = files.map(({ id, pages }) => {
        const { name, url } = this.files.get(id);
        return { type: "file", file: { filename: name, file_data: url, pages: pages || null } };
      });
      const question = { role: "user", content: [...parts, { type: "text", text }] };
      const wasSaid = answer.text && ["finished", "stopped"].includes(answer.state);
      return wasSaid ? [question, { role: "assistant", content: answer.text }] : [question];
    });
  }
}

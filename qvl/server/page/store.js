// Keeps chats in the browser's IndexedDB. The server stores nothing.
//
// A message is { text, files: [{ id, name, pages }] }, and a turn is a message with its `answer`. Drafts and the files'
// contents have stores of their own, so that a keystroke rewrites neither the turns nor a picture.

// Each event has a chat's id. "changed" and "deleted" tell of another tab's doing. "failed" comes when the browser will
// not store a chat, and "moved" when one goes on under a new id, because another tab has saved it meanwhile.
export const events = new EventTarget();
const tabs = new BroadcastChannel("chats");
const announce = (name, id) => events.dispatchEvent(new CustomEvent(name, { detail: id }));
tabs.onmessage = ({ data }) => announce(...data);

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

let database = null;
const opened = new Promise((resolve) => {
  const request = indexedDB.open("qvl", 1);
  request.onupgradeneeded = () => ["chats", "drafts", "files"].forEach((name) => request.result.createObjectStore(name));
  request.onsuccess = () => resolve((database = request.result));
  request.onerror = resolve;
}).catch(() => {});

// Runs a transaction, and returns the result of the request that `work` returns. It throws if nothing can be stored.
function inStore(name, mode, work) {
  return new Promise((resolve, reject) => {
    const transaction = database.transaction(name, mode);
    const request = work(transaction.objectStore(name));
    Object.assign(transaction, { oncomplete: () => resolve(request?.result), onabort: reject });
  });
}
const read = (name, work) => inStore(name, "readonly", work).catch(() => undefined);
const filesOf = (id) => IDBKeyRange.bound([id], [id, []]);

const unsaved = new Map(); // the chats that could not be stored whole, by id. They last until the page is left.

export async function listChats() {
  const stored = (await read("chats", (store) => store.getAll())) ?? [];
  const chats = [...stored.filter(({ id }) => !unsaved.has(id)), ...unsaved.values()];
  return chats.filter(({ title }) => title).sort((one, other) => other.saved - one.saved);
}

export async function deleteChat(id) {
  unsaved.delete(id);
  tabs.postMessage(["deleted", id]);
  const keys = Object.entries({ chats: id, drafts: id, files: filesOf(id) });
  await Promise.allSettled(keys.map(([name, key]) => inStore(name, "readwrite", (store) => store.delete(key))));
}

export class Chat {
  id = newId();
  turns = [];
  draft = { text: "", files: [] };
  files = new Map(); // by id: { name, url, kind, count, size, preview }. One that could not be stored may be missing.
  saved = Date.now();
  isDeleted = false;
  #revision; // of the stored chat, as this tab last read or wrote it

  static async open(id) {
    await opened;
    if (unsaved.has(id)) return unsaved.get(id);
    const chat = Object.assign(new Chat(), { id });
    chat.draft = (await read("drafts", (store) => store.get(id))) ?? chat.draft;
    chat.adopt(await chat.read());
    return chat;
  }

  // Returns the stored chat, and reads any files that it has gained.
  async read() {
    const stored = (await read("chats", (store) => store.get(this.id))) ?? { turns: [] };
    if ([...stored.turns, this.draft].some(({ files }) => files.some(({ id }) => !this.files.has(id)))) {
      const files = (await read("files", (store) => store.getAll(filesOf(this.id)))) ?? [];
      for (const file of files) this.files.set(file.id, file);
    }
    return stored;
  }

  adopt({ turns, revision }) {
    // An answer that was saved while it was being written has lost its page.
    for (const { answer } of turns.filter((turn) => turn.answer.state === "running")) {
      Object.assign(answer, { state: "incomplete", note: "The page was left before it ended, or another tab has it." });
    }
    this.turns = turns;
    this.#revision = revision;
  }

  get isUnsaved() {
    return unsaved.has(this.id);
  }

  get title() {
    const { text, files } = this.turns[0] ?? this.draft;
    return [...files.map(({ name }) => name), text.trim()].filter(Boolean).join(" · ").slice(0, 200);
  }

  async #write(name, work) {
    if (this.isDeleted) return;
    await inStore(name, "readwrite", work).catch(() => {
      unsaved.set(this.id, this);
      announce("failed", this.id);
    });
  }

  #writeFile(file) {
    return this.#write("files", (store) => store.put(file, [this.id, file.id]));
  }

  // Never overwrites what another tab has saved.
  async save() {
    this.saved = Date.now();
    await this.#write("chats", (store) => {
      const asked = this.id;
      store.get(asked).onsuccess = ({ target: { result: stored } }) => {
        if (stored && asked === this.id && stored.revision !== this.#revision && !this.isUnsaved) this.#move();
        const { id, title, turns, saved } = this;
        if (title) store.put({ id, title, turns, saved, revision: (this.#revision = newId()) }, id);
        else store.delete(id);
      };
    });
    tabs.postMessage(["changed", this.id]);
  }

  #move() {
    this.id = newId();
    this.files.forEach((file) => this.#writeFile(file));
    this.saveDraft();
    announce("moved", this.id);
  }

  // Saves the turns as a chat of their own, and returns its id.
  saveCopy() {
    const copy = Object.assign(new Chat(), { turns: this.turns, files: this.files });
    for (const { id } of this.turns.flatMap(({ files }) => files)) this.files.has(id) && copy.#writeFile(this.files.get(id));
    copy.save();
    return copy.id;
  }

  saveDraft() {
    const { text, files } = this.draft;
    this.#write("drafts", (store) => {
      if (text || files.length) store.put(this.draft, this.id);
      else store.delete(this.id);
      store.transaction.commit(); // at once, so that it outlasts a page that is being left
    });
    if (!this.turns.length) this.save(); // a chat that has only a draft is listed too
  }

  // The file joins the draft only once it is stored, since leaving the page aborts a write.
  async attach(file) {
    const id = newId();
    this.files.set(id, { ...file, id });
    await this.#writeFile(this.files.get(id));
    this.draft.files.push({ id, name: file.name, pages: "" });
    this.saveDraft();
  }

  // Forgets a file that was taken out of the draft, unless another tab has sent that draft.
  detach(id) {
    if (this.turns.some(({ files }) => files.some((use) => use.id === id))) return;
    this.files.delete(id);
    this.#write("files", (store) => store.delete([this.id, id]));
  }

  // Returns the turns as the model gets them. A refused question is left out, and so is an answer that broke off.
  get messages() {
    return this.turns.flatMap(({ text, files, answer }) => {
      if (answer.state === "refused") return [];
      // Files come first, so that another question about them starts with what the server has already read.
      const parts = files.filter(({ id }) => this.files.has(id)).map(({ id, name, pages }) => ({
        type: "file",
        file: { filename: name, file_data: this.files.get(id).url, pages: pages || null },
      }));
      const question = { role: "user", content: [...parts, { type: "text", text }] };
      const wasSaid = answer.text && ["finished", "stopped"].includes(answer.state);
      return wasSaid ? [question, { role: "assistant", content: answer.text }] : [question];
    });
  }
}

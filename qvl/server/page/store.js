// Keeps chats in the browser's IndexedDB. The server stores nothing.
//
// A message is { text, files: [{ id, name, pages }] }, and a turn is a message with its `answer`. Drafts and the files'
// contents have stores of their own, so that a keystroke rewrites neither the turns nor a picture.
// Two tabs may each have a draft for one chat. A tab stores each version under a new key, and deletes the one it had.
// Any tab may write between two transactions. So a deletion shares one with its check, and files are kept after what names them.

// Each event has a chat's id. "changed", "drafted" and "deleted" are from another tab. "storage" comes when the browser will
// not store a chat or has at last, and "moved" when one goes on under a new id, because another tab has saved it.
export const events = new EventTarget();
const tabs = new BroadcastChannel("chats");
const announce = (name, id) => events.dispatchEvent(new CustomEvent(name, { detail: id }));
tabs.onmessage = ({ data }) => announce(...data);

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

const STORES = ["chats", "drafts", "files"];
let database = null;
const opened = new Promise((resolve) => {
  const request = indexedDB.open("qvl", 1);
  request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name));
  request.onsuccess = () => resolve((database = request.result));
  request.onerror = resolve;
}).catch(() => {});

// Runs a transaction on one store or several, and returns the result of each request that `work` returns.
// It throws if nothing can be stored.
function inStore(names, mode, work) {
  return new Promise((resolve, reject) => {
    const transaction = database.transaction(names, mode);
    const made = work(...[names].flat().map((name) => transaction.objectStore(name)));
    const oncomplete = () => resolve(Array.isArray(made) ? made.map(({ result }) => result) : made?.result);
    Object.assign(transaction, { oncomplete, onabort: reject });
  });
}
const read = (name, work) => inStore(name, "readonly", work).catch(() => undefined);
const draftsOf = (id) => IDBKeyRange.bound(id, `${id} ~`); // after the space comes the time
const filesOf = (id) => IDBKeyRange.bound([id], [id, []]);

const unsaved = new Map(); // the chats that could not be stored whole, by id. They last until the page is left.
export const hasUnsaved = () => unsaved.size > 0;
const MS_BETWEEN_RETRIES = 5000;
const retry = () => Promise.all([...unsaved.values()].map((chat) => chat.saveWhole()));
setInterval(retry, MS_BETWEEN_RETRIES);

// The key of the draft that this tab has written for a chat outlasts a reload, where the browser allows that.
function ownDraftKey(id) {
  try { return sessionStorage.getItem(`draft ${id}`); } catch {}
}
function setOwnDraftKey(id, key) {
  try { sessionStorage.setItem(`draft ${id}`, key); } catch {}
}

// The answer that a turn shows and sends, which is the earlier one until a new one begins.
export const saidIn = ({ answer }) => answer.earlier ?? answer;

export async function listChats() {
  const stored = (await read("chats", (store) => store.getAll())) ?? [];
  const chats = [...stored.filter(({ id }) => !unsaved.has(id)), ...unsaved.values()];
  return chats.filter(({ title }) => title).sort((one, other) => other.saved - one.saved);
}

// With a `revision`, the chat stays if a tab has changed it since then, or has a draft for it.
export async function deleteChat(id, revision) {
  if (unsaved.delete(id)) announce("storage", id);
  const erase = (chats, drafts, files) => {
    const stored = chats.get(id);
    drafts.count(draftsOf(id)).onsuccess = ({ target: { result: hasDraft } }) => {
      if (revision && (hasDraft || stored.result?.revision !== revision)) return;
      tabs.postMessage(["deleted", id]);
      chats.delete(id);
      drafts.delete(draftsOf(id));
      files.delete(filesOf(id));
    };
  };
  await inStore(STORES, "readwrite", erase).catch(() => {});
  await retry();
}

export class Chat {
  id = newId();
  turns = [];
  draft = { text: "", files: [] };
  files = new Map(); // by id: { name, url, kind, count, size, preview, fault }. One that could not be stored may be missing.
  saved = Date.now();
  isDeleted = false;
  #revision; // of the stored chat, as this tab last read or wrote it
  #draftKeys = []; // of the versions of its draft that this tab has read or written, and that may still be stored
  #sentKeys = []; // of a draft that has become a turn, until that is stored
  #failures = 0;

  static async open(id) {
    await opened;
    if (unsaved.has(id)) return unsaved.get(id);
    const chat = Object.assign(new Chat(), { id });
    const both = (store) => [store.getAllKeys(draftsOf(id)), store.getAll(draftsOf(id))];
    const [keys, drafts] = (await read("drafts", both)) ?? [[], []];
    const at = keys.indexOf(ownDraftKey(id)); // or else -1, for the latest
    if (keys.length) [chat.draft, chat.#draftKeys] = [drafts.at(at), [keys.at(at)]];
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

  async #write(names, work) {
    if (this.isDeleted) return;
    await inStore(names, "readwrite", work).catch(() => {
      this.#failures++;
      unsaved.set(this.id, this);
      announce("storage", this.id);
    });
  }

  // Stores those of some messages' files that are missing. Another tab may have removed one from its draft.
  keepFiles(...messages) {
    const files = messages.flatMap(({ files }) => files).flatMap(({ id }) => this.files.get(id) ?? []);
    const keep = (store, file, key = [this.id, file.id]) => {
      store.count(key).onsuccess = ({ target }) => void (target.result || store.put(file, key));
    };
    return Promise.all(files.map((file) => this.#write("files", (store) => keep(store, file))));
  }

  async saveWhole() {
    const failures = this.#failures;
    await Promise.all([this.saveDraft(), this.save(), this.keepFiles(...this.turns, this.draft)]);
    if (failures === this.#failures && unsaved.delete(this.id)) announce("storage", this.id);
  }

  // Never overwrites what another tab has saved. A chat with no title is listed while any tab has a draft for it.
  async save() {
    this.saved = Date.now();
    const sent = this.#sentKeys;
    // Keystrokes wait for a transaction that has the drafts, so most saves leave them out.
    await this.#write(sent.length || !this.title ? ["chats", "drafts"] : "chats", (chats, drafts) => {
      const asked = this.id;
      sent.forEach((key) => drafts.delete(key));
      chats.transaction.addEventListener("complete", () => sent === this.#sentKeys && (this.#sentKeys = []));
      chats.get(asked).onsuccess = ({ target: { result: stored } }) => {
        if (stored && asked === this.id && stored.revision !== this.#revision) this.#move();
        const before = this.#revision;
        chats.transaction.addEventListener("abort", () => (this.#revision = before));
        const { id, title, turns, saved } = this;
        if (title) chats.put({ id, title, turns, saved, revision: (this.#revision = newId()) }, id);
        else if (drafts) drafts.count(draftsOf(id)).onsuccess = ({ target }) => void (target.result || chats.delete(id));
      };
    });
    tabs.postMessage(["changed", this.id]);
    if (sent.length) tabs.postMessage(["drafted", this.id]);
  }

  // Begins a new draft. The stored one is deleted by the next `save`, together with storing the turn that it becomes.
  startDraft() {
    [this.#sentKeys, this.#draftKeys] = [[...this.#sentKeys, ...this.#draftKeys], []];
    this.draft = { text: "", files: [] };
  }

  #move() {
    const wasUnsaved = unsaved.delete(this.id);
    this.id = newId();
    if (wasUnsaved) unsaved.set(this.id, this);
    this.keepFiles(...this.turns, this.draft);
    this.saveDraft();
    announce("moved", this.id);
  }

  // Saves the turns as a chat of their own, and returns it.
  saveCopy() {
    const copy = Object.assign(new Chat(), { turns: this.turns, files: this.files });
    copy.saveWhole();
    return copy;
  }

  // Another tab may have gone on with it.
  deleteIfUnchanged() {
    return deleteChat(this.id, this.#revision);
  }

  #writeDraft() {
    const { text, files } = this.draft;
    const [old, key] = [this.#draftKeys, `${this.id} ${Date.now()} ${newId()}`];
    this.#draftKeys = [...old, key];
    setOwnDraftKey(this.id, key);
    const written = this.#write("drafts", (store) => {
      old.forEach((each) => store.delete(each));
      if (text || files.length) store.put(this.draft, key);
      store.transaction.addEventListener("complete", () => (this.#draftKeys = this.#draftKeys.filter((each) => !old.includes(each))));
      store.transaction.commit(); // at once, so that it outlasts a page that is being left
    });
    if (!this.isUnsaved) this.keepFiles(this.draft); // or each keystroke would try a large file again
    return written;
  }

  async saveDraft() {
    const written = this.#writeDraft();
    if (!this.turns.length) this.save(); // a chat that has only a draft is listed too
    await written;
    tabs.postMessage(["drafted", this.id]);
  }

  // A tab that was opened with this one's draft deletes it with its first change.
  async restoreDraft() {
    const key = ownDraftKey(this.id);
    const { text, files } = this.draft;
    if (!this.#draftKeys.includes(key) || !(text || files.length) || (await read("drafts", (store) => store.count(key)))) return;
    await this.#writeDraft();
    if (!(await read("chats", (store) => store.count(this.id)))) this.save();
  }

  // Returns the file's entry for a message, but only once it is stored, since leaving the page aborts a write.
  async attach(file) {
    const use = { id: newId(), name: file.name, pages: "" };
    this.files.set(use.id, { ...file, id: use.id });
    await this.keepFiles({ files: [use] });
    return use;
  }

  // Forgets a file that was taken out of a message, unless a turn or a draft in any tab still has it.
  detach(id) {
    return this.#write(STORES, (chats, drafts, files) => {
      const stored = chats.get(this.id);
      drafts.getAll(draftsOf(this.id)).onsuccess = ({ target }) => {
        const messages = [...(stored.result?.turns ?? []), ...this.turns, ...target.result];
        if (messages.some((message) => message.files.some((use) => use.id === id))) return;
        this.files.delete(id);
        files.delete([this.id, id]);
      };
    });
  }

  // Returns the turns as the model gets them, with the roles in alternation. A refused question is left out, and so is
  // an answer that broke off. A question with no answer becomes part of the next: only its files, if it was stopped.
  get messages() {
    const messages = [];
    let content = [];
    for (const { text, files, answer } of this.turns) {
      const isLast = answer === this.turns.at(-1).answer;
      const said = saidIn({ answer });
      if (said.state === "refused") continue;
      // Files come first, so that another question about them starts with what the server has already read.
      for (const { id, name, pages } of files.filter(({ id }) => this.files.has(id))) {
        content.push({ type: "file", file: { filename: name, file_data: this.files.get(id).url, pages: pages || null } });
      }
      const wasSaid = said.text && ["finished", "stopped"].includes(said.state);
      if (isLast || wasSaid) {
        messages.push({ role: "user", content: [...content, { type: "text", text }] });
        if (!isLast) messages.push({ role: "assistant", content: said.text });
        content = [];
      } else if (said.state !== "stopped") content.push({ type: "text", text: `${text}\n\n` });
    }
    return messages;
  }
}

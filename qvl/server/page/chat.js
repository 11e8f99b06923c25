// Joins the page's controls to the open chat, whose id is the URL's fragment. So Reload and Back return to it.

import { newAnswer, receive, render } from "./answer.js";
import { add, addButton, onFirstClick, sendOnEnter } from "./elements.js";
import * as server from "./server.js";
import * as store from "./store.js";
import { faultsOf, showTiles } from "./tiles.js";
import { addTurn } from "./view.js";

const MS_BETWEEN_SAVES = 1000; // of an answer that is being written
const $ = (id) => document.getElementById(id);

let chat = null;
let running = null; // while an answer is being written: its `controller`, and the promise `ended`
let attaching = Promise.resolve(); // files are checked one after another, so that they keep their order
const attachingTo = []; // the chat of each file that is being checked
let followedTo = null; // where the page last scrolled to, unless the reader has since scrolled up

function showError(message) {
  if (![...$("errors").children].some((each) => each.textContent === message)) add($("errors"), "div", { textContent: message });
}

function clearMessages() {
  $("errors").replaceChildren();
  $("notice").hidden = true;
}

function showNotice(message, undo) {
  $("notice").firstChild.textContent = message;
  $("notice").hidden = false;
  $("undo").hidden = !undo;
  $("undo").onclick = onFirstClick(undo);
}

function scrollToEnd() {
  $("scroller").scrollTop = $("scroller").scrollHeight;
  followedTo = $("scroller").scrollTop;
}

// Follows a growing answer, unless the reader has scrolled up, however little.
function keepingEndInView(change) {
  const { scrollHeight, scrollTop, clientHeight } = $("scroller");
  const follows = scrollHeight - scrollTop - clientHeight < 1.5 || scrollTop >= (followedTo ?? Infinity);
  change();
  if (follows) scrollToEnd();
  else followedTo = null;
}

// Shows the turns from number `first` on anew, and returns the functions that update their answers.
function showTurns(first = 0) {
  [...$("chat").children].slice(first).forEach((each) => each.remove());
  const show = (turn, offset) => addTurn($("chat"), turn, chat, (...asked) => askAgain(first + offset, ...asked));
  const updates = chat.turns.slice(first).map(show);
  document.title = chat.turns.length ? `${chat.title} – qvl` : "qvl";
  scrollToEnd();
  Promise.allSettled([...$("chat").querySelectorAll("img")].map((picture) => picture.decode())).then(scrollToEnd);
  return updates;
}

function showAttached() {
  showTiles($("attached"), chat.draft, chat, (removed) => {
    chat.saveDraft();
    if (removed) chat.detach(removed);
  });
}

function showDraft() {
  $("text").value = chat.draft.text;
  showAttached();
}

// Stop has a place of its own, so that a click which comes just too late sends nothing.
function setRunning(value) {
  running = value;
  $("stop").hidden = !running;
  $("send").disabled = Boolean(running);
  $("chat").ariaBusy = Boolean(running);
}

function stop() {
  running?.controller.abort();
  return running?.ended;
}

const isEmpty = ({ text, files }) => !text.trim() && !files.length;

// Makes a message the turn with this number, in place of any turns from there on, and has it answered.
function ask(number, { text, files, answer: replaced }) {
  clearMessages();
  const answer = newAnswer(replaced);
  chat.turns = [...chat.turns.slice(0, number), { text, files, answer }];
  chat.save();
  chat.keepFiles({ files });
  showModel();
  const update = showTurns(number)[0];
  let saved = performance.now();
  let timer = null;
  const show = () => {
    timer = null;
    keepingEndInView(update);
    if (performance.now() - saved < MS_BETWEEN_SAVES) return;
    saved = performance.now();
    chat.save();
  };
  const changed = () => (timer ??= setTimeout(show)); // chunks that come together are laid out once
  const controller = new AbortController();
  const ended = receive(chat, controller.signal, changed).then(() => {
    clearTimeout(timer);
    keepingEndInView(() => (setRunning(null), update()));
    if ($("undo").hidden) $("notice").hidden = true;
    if (answer.text && !answer.html) render(answer).then(() => keepingEndInView(update));
    return chat.save();
  });
  setRunning({ controller, ended });
  $("text").focus();
}

function isBusy() {
  if (running) showNotice("An answer is being written. Wait for it, or stop it.");
  return Boolean(running);
}

// Waits for a message's files, and returns whether it can be sent. It may be about a file that was refused.
async function isReady(message) {
  const [owner, wasChecking] = [chat, $("checking").firstChild];
  await attaching;
  if (wasChecking && $("errors").firstChild) return false;
  const faults = await faultsOf(message, owner);
  faults.forEach(showError);
  return !faults.length && owner === chat && !$("composer").inert && !isEmpty(message) && !isBusy();
}

// `message` is the turn itself, or the question that was edited in `form`. That may be cancelled while its files open.
async function askAgain(number, message, form) {
  if (!(await isReady(message)) || !(form ? form.isConnected : chat.turns[number] === message)) return;
  const before = chat.turns;
  const { text, earlier } = before[number].answer;
  const isAnswered = text || earlier;
  const copy = (number < before.length - 1 || (isAnswered && form)) && chat.saveCopy();
  ask(number, message);
  if (!copy && !isAnswered) return;
  showNotice(copy ? "The chat as it was is kept under Chats." : "A new answer replaces the last.", async () => {
    await stop();
    chat.turns = before;
    clearMessages();
    showTurns();
    $("text").focus();
    await chat.saveWhole();
    if (copy && !chat.isUnsaved) copy.deleteIfUnchanged();
  });
}

// Files join the question that is being edited in `form`, or else the draft. They go on opening if the chat is left.
function attach(blobs, form) {
  if ($("composer").inert) return;
  const owner = chat;
  $("errors").replaceChildren();
  for (const blob of blobs) {
    const waiting = add($("checking"), "div", { textContent: `Opening ${blob.name}…` });
    attachingTo.push(owner);
    attaching = attaching.then(showModel).then(async () => {
      try {
        const use = await owner.attach(await server.checkedFile(blob));
        if (form?.isConnected) return form.take(use);
        owner.draft.files.push(use);
        owner.saveDraft();
        showAttached();
      } catch (error) {
        showError(error.message.includes(blob.name) ? error.message : `${blob.name} was not added. ${error.message}`);
      } finally {
        waiting.remove();
        attachingTo.splice(attachingTo.indexOf(owner), 1);
      }
    });
  }
  (form?.querySelector("textarea") ?? $("text")).focus();
}

async function send() {
  const message = chat.draft;
  if (!(await isReady(message)) || message !== chat.draft) return;
  chat.startDraft();
  ask(chat.turns.length, message);
  showDraft();
}

// Opens the URL's chat. The open one first gets the end of its answer, which relies on `chat`.
async function openChat() {
  $("composer").inert = $("chat").inert = true;
  $("checking").replaceChildren();
  attaching = Promise.resolve();
  await stop();
  if (!location.hash) history.replaceState(null, "", `#${store.newId()}`);
  const id = location.hash.slice(1);
  const opened = attachingTo.find((each) => each.id === id) ?? (await store.Chat.open(id));
  if (opened.id !== location.hash.slice(1)) return; // the user has gone on to another
  chat = opened;
  showDraft();
  showTurns().forEach((update, number) => {
    const { answer } = chat.turns[number];
    if (answer.state === "incomplete" || !answer.html) render(answer).then(() => keepingEndInView(update));
  });
  $("composer").inert = $("chat").inert = false;
  $("text").focus();
}

function leaveIfOpen(deletedId) {
  if (deletedId !== chat?.id) return;
  chat.isDeleted = true;
  location.replace(`#${store.newId()}`);
}

async function showChats() {
  const chats = await store.listChats();
  const list = $("chats").querySelector("ul");
  list.replaceChildren();
  for (const { id, title, saved, turns } of chats) {
    const row = add(list, "li", { className: "row", ariaCurrent: id === chat.id ? "true" : null });
    const lines = add(row, "div");
    add(lines, "a", { href: `#${id}`, textContent: title, dir: "auto", onclick: () => $("chats").close() });
    // A chat and its kept copy begin alike, and differ in their ends.
    const last = turns.at(-1);
    const end = [turns.length > 1 && last.text.slice(0, 40), last?.answer.text.slice(0, 100)].filter(Boolean).join(" → ");
    add(lines, "span", { className: "note", textContent: end, dir: "auto" });
    const time = new Date(saved).toLocaleString([], { dateStyle: "short", timeStyle: "medium" });
    const size = ["draft", "1 question"][turns.length] ?? `${turns.length} questions`;
    add(lines, "span", { className: "note", textContent: `${row.ariaCurrent ? "Open now · " : ""}${size} · ${time}` });
    const remove = async () => {
      if (!confirm(`Delete "${title}" and its files for good?`)) return;
      leaveIfOpen(id);
      await store.deleteChat(id);
      row.remove();
      $("chats").querySelector("button").focus();
    };
    addButton(row, "Delete", remove, { ariaLabel: `Delete ${title}` });
  }
  $("chats").showModal();
}

// Returns any error. The server may have been started again with another model, so this is asked often.
async function showModel() {
  try {
    const { model, sees } = await server.connect();
    $("model").textContent = model;
    $("hint").textContent = sees ? "Drop or paste a picture or a PDF, and ask about it." : "Ask a question. This model reads only text.";
    $("attach").disabled = !sees;
    $("access").hidden = true;
  } catch (error) {
    return error;
  }
}

async function connect() {
  $("key-error").textContent = "";
  const error = await showModel();
  if (!error) $("text").focus();
  else if ($("access").hidden) showError(error.message);
  else $("key-error").textContent ||= error.message; // unless the key was denied
}

server.events.addEventListener("denied", ({ detail: hadKey }) => {
  $("key-error").textContent = hadKey ? "That is not this server's API key." : "This server needs its API key.";
  $("access").hidden = false;
  $("key").focus();
});
store.events.addEventListener("storage", () => ($("unsaved").hidden = !store.hasUnsaved()));
store.events.addEventListener("drafted", ({ detail: id }) => id === chat?.id && chat.restoreDraft());
store.events.addEventListener("deleted", ({ detail: id }) => leaveIfOpen(id));
store.events.addEventListener("moved", ({ detail: id }) => {
  if (id === chat.id && !$("composer").inert) history.replaceState(null, "", `#${id}`);
  showError("Another tab changed this chat, so both versions are kept under Chats.");
});
store.events.addEventListener("changed", async ({ detail: id }) => {
  const stored = id === chat?.id && (await chat.read());
  // A tab that has changes of its own keeps them, and both versions are stored when it saves.
  if (!stored || id !== chat.id || running || chat.isUnsaved || $("chat").querySelector("form")) return;
  chat.adopt(stored);
  $("notice").hidden = true; // its Undo would discard the other tab's turns
  showTurns();
});

$("access").onsubmit = (event) => {
  event.preventDefault();
  server.useKey($("key").value);
  $("errors").replaceChildren();
  connect();
};
$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("send").onclick = onFirstClick(send);
$("stop").onclick = () => (stop(), $("text").focus());
$("text").oninput = () => {
  chat.draft.text = $("text").value;
  chat.saveDraft();
};
sendOnEnter($("text"));
$("composer").onkeydown = ({ key }) => void (key === "Escape" && stop());
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach([...$("files").files]);
  $("files").value = "";
};
$("earlier").onclick = showChats;
$("new").onclick = () => {
  const { id, title } = chat;
  if (!title && !$("checking").firstChild) return $("text").focus();
  history.pushState(null, "", `#${store.newId()}`);
  clearMessages();
  openChat();
  showNotice("The last chat is kept under Chats.", () => (location.hash = id));
};

document.addEventListener("paste", (event) => {
  if (!event.clipboardData.files.length) return;
  if (!event.clipboardData.getData("text/plain")) event.preventDefault(); // office programs copy text with a picture of it
  attach([...event.clipboardData.files], document.activeElement.closest("form.question"));
});
for (const name of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", name === "dragover");
    if (name === "drop") attach([...event.dataTransfer.files], event.target.closest?.("form.question"));
  });
}
addEventListener("hashchange", () => (clearMessages(), openChat()));
addEventListener("focus", showModel);
addEventListener("pagehide", () => running && chat.save());
openChat().then(connect);

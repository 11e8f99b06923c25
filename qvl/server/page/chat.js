// Joins the page's controls to the open chat, whose id is the URL's fragment. So Reload and Back return to it.

import { newAnswer, receive, render } from "./answer.js";
import * as server from "./server.js";
import * as store from "./store.js";
import { add, addButton, addTurn, onFirstClick, sendOnEnter, showTiles } from "./view.js";

const MS_BETWEEN_SAVES = 1000; // of an answer that is being written
const $ = (id) => document.getElementById(id);

let chat = null;
let running = null; // while an answer is being written: its `controller`, and the promise `ended`
let attaching = Promise.resolve(); // files are checked one after another, so that they keep their order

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

// Follows a growing answer, unless the reader has scrolled up.
function keepingEndInView(change) {
  const view = $("scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 60;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

// Shows the turns from number `first` on anew, and returns the functions that update their answers.
function showTurns(first = 0) {
  [...$("chat").children].slice(first).forEach((each) => each.remove());
  const show = (turn, offset) => addTurn($("chat"), turn, chat, (message) => askAgain(first + offset, message));
  const updates = chat.turns.slice(first).map(show);
  document.title = chat.turns.length ? `${chat.title} – qvl` : "qvl";
  const toEnd = () => ($("scroller").scrollTop = $("scroller").scrollHeight);
  toEnd();
  Promise.allSettled([...$("chat").querySelectorAll("img")].map((picture) => picture.decode())).then(toEnd);
  return updates;
}

function showAttached() {
  showTiles($("attached"), chat.draft, chat, (removed) => {
    if (removed) chat.detach(removed);
    chat.saveDraft();
  });
}

function showDraft() {
  $("text").value = chat.draft.text;
  showAttached();
}

function setRunning(value) {
  running = value;
  $("send").textContent = running ? "Stop" : "Send";
  $("chat").ariaBusy = Boolean(running);
}

function stop() {
  running?.controller.abort();
  return running?.ended;
}

const isEmpty = ({ text, files }) => !text.trim() && !files.length;

// Makes a message the turn with this number, in place of any turns from there on, and has it answered.
function ask(number, { text, files }) {
  clearMessages();
  chat.turns = [...chat.turns.slice(0, number), { text, files, answer: newAnswer() }];
  chat.save();
  const update = showTurns(number)[0];
  let saved = performance.now();
  const changed = () => {
    keepingEndInView(update);
    if (performance.now() - saved < MS_BETWEEN_SAVES) return;
    saved = performance.now();
    chat.save();
  };
  const controller = new AbortController();
  const ended = receive(chat, controller.signal, changed).then(() => {
    keepingEndInView(() => (setRunning(null), update()));
    if ($("undo").hidden) $("notice").hidden = true;
    return chat.save();
  });
  setRunning({ controller, ended });
  $("text").focus();
}

function isBusy() {
  if (running) showNotice("An answer is being written. Wait for it, or stop it.");
  return Boolean(running);
}

function askAgain(number, message) {
  if (isEmpty(message) || isBusy()) return;
  const before = chat.turns;
  const copy = number < before.length - 1 && chat.saveCopy();
  ask(number, message);
  if (!copy && !before[number].answer.text) return;
  showNotice(copy ? "The chat as it was is kept under Chats." : "The answer was replaced.", async () => {
    await stop();
    chat.turns = before;
    clearMessages();
    showTurns();
    $("text").focus();
    await chat.save();
    if (copy && !chat.isUnsaved) store.deleteChat(copy);
  });
}

function attach(blobs) {
  if ($("composer").inert) return;
  $("errors").replaceChildren();
  for (const blob of blobs) {
    const waiting = add($("checking"), "div", { textContent: `Opening ${blob.name}…` });
    attaching = attaching.then(async () => {
      try {
        await chat.attach(await server.checkedFile(blob));
        showAttached();
      } catch (error) {
        showError(error.message.includes(blob.name) ? error.message : `${blob.name} was not added. ${error.message}`);
      }
      waiting.remove();
    });
  }
  $("text").focus();
}

async function send() {
  if ($("checking").firstChild) {
    await attaching;
    // The question may be about a file that was refused, or the user may be on the way to another chat.
    if ($("errors").firstChild || $("composer").inert) return;
  }
  if (isEmpty(chat.draft) || isBusy()) return;
  ask(chat.turns.length, chat.draft);
  chat.draft = { text: "", files: [] };
  chat.saveDraft();
  showDraft();
}

// Opens the URL's chat. The open one first gets its files and the end of its answer, so both can rely on `chat`.
async function openChat() {
  $("composer").inert = $("chat").inert = true;
  await attaching;
  await stop();
  if (!location.hash) history.replaceState(null, "", `#${store.newId()}`);
  const opened = await store.Chat.open(location.hash.slice(1));
  if (opened.id !== location.hash.slice(1)) return; // the user has gone on to another
  chat = opened;
  showDraft();
  showTurns().forEach((update, number) => {
    const { answer } = chat.turns[number];
    if (answer.state === "incomplete" || !answer.html) render(answer).then(() => keepingEndInView(update));
  });
  $("unsaved").hidden = !chat.isUnsaved;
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
  for (const { id, title, saved } of chats) {
    const row = add(list, "li", { className: "row" });
    add(row, "a", { href: `#${id}`, textContent: title, dir: "auto", onclick: () => $("chats").close() });
    add(row, "span", { className: "note", textContent: new Date(saved).toLocaleString([], { dateStyle: "short", timeStyle: "short" }) });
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

async function connect() {
  try {
    const { model, sees } = await server.connect();
    $("model").textContent = model;
    if (!sees) $("hint").textContent = "Ask a question. This model reads only text.";
    $("attach").disabled = !sees;
    $("access").hidden = true;
    $("text").focus();
  } catch (error) {
    if ($("access").hidden) showError(error.message);
  }
}

server.events.addEventListener("denied", ({ detail: hadKey }) => {
  $("key-error").textContent = hadKey ? "That is not this server's API key." : "This server needs its API key.";
  $("access").hidden = false;
  $("key").focus();
});
store.events.addEventListener("failed", () => ($("unsaved").hidden = !chat.isUnsaved));
store.events.addEventListener("deleted", ({ detail: id }) => leaveIfOpen(id));
store.events.addEventListener("moved", ({ detail: id }) => {
  if (id === chat.id && !$("composer").inert) history.replaceState(null, "", `#${id}`);
  showError("Another tab changed this chat, so both versions are kept under Chats.");
});
store.events.addEventListener("changed", async ({ detail: id }) => {
  const stored = id === chat?.id && (await chat.read());
  if (!stored || id !== chat.id || running || chat.isUnsaved) return;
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
$("send").onclick = onFirstClick(() => (running ? stop() : send()));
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
  if (!title) return $("text").focus();
  history.pushState(null, "", `#${store.newId()}`);
  clearMessages();
  openChat();
  showNotice("The last chat is kept under Chats.", () => (location.hash = id));
};

document.addEventListener("paste", (event) => {
  if (!event.clipboardData.files.length) return;
  if (!event.clipboardData.getData("text/plain")) event.preventDefault(); // office programs copy text with a picture of it
  attach([...event.clipboardData.files]);
});
for (const name of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", name === "dragover");
    if (name === "drop") attach([...event.dataTransfer.files]);
  });
}
addEventListener("hashchange", () => (clearMessages(), openChat()));
addEventListener("pagehide", () => running && chat.save());
openChat().then(connect);

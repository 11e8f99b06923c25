// Joins the page's controls to the open chat, whose id is the URL's fragment. So Reload and Back return to it.

import { newAnswer, receive, render } from "./answer.js";
import * as server from "./server.js";
import * as store from "./store.js";
import { add, addButton, addTurn, sendOnEnter, showTiles } from "./view.js";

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

function offerUndo(message, undo) {
  $("notice").firstChild.textContent = message;
  $("notice").hidden = false;
  $("undo").onclick = undo;
}

// Follows a growing answer, unless the reader has scrolled up.
function keepingEndInView(change) {
  const view = $("scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 60;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

// Shows every turn, and returns the functions that update their answers.
function showTurns() {
  $("chat").replaceChildren();
  const updates = chat.turns.map((turn, number) => addTurn($("chat"), turn, chat, (message) => askAgain(number, message)));
  const toEnd = () => ($("scroller").scrollTop = $("scroller").scrollHeight);
  toEnd();
  Promise.allSettled([...$("chat").querySelectorAll("img")].map((picture) => picture.decode())).then(toEnd);
  return updates;
}

function showDraft() {
  $("text").value = chat.draft.text;
  showTiles($("attached"), chat.draft, chat, () => chat.saveDraft());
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
  const update = showTurns().at(-1);
  let saved = performance.now();
  const changed = () => {
    keepingEndInView(update);
    if (performance.now() - saved < MS_BETWEEN_SAVES) return;
    saved = performance.now();
    chat.save();
  };
  const controller = new AbortController();
  const ended = receive(chat, controller.signal, changed).then(() => {
    chat.save();
    keepingEndInView(() => (setRunning(null), update()));
  });
  setRunning({ controller, ended });
  $("text").focus();
}

function askAgain(number, message) {
  if (running || isEmpty(message)) return;
  const before = chat.turns;
  const later = before.length - number - 1;
  ask(number, message);
  if (!later && !before[number].answer.text) return;
  offerUndo(later ? "The later messages were replaced." : "The answer was replaced.", async () => {
    await stop();
    chat.turns = before;
    chat.save();
    clearMessages();
    showTurns();
    $("text").focus();
  });
}

function attach(blobs) {
  clearMessages();
  const target = chat;
  for (const blob of blobs) {
    const waiting = add($("checking"), "div", { textContent: `Opening ${blob.name}…` });
    attaching = attaching.then(async () => {
      try {
        const use = target.addFile(await server.checkedFile(blob));
        target.draft.files.push(use);
        target.saveDraft();
        showTiles($("attached"), chat.draft, chat, () => chat.saveDraft());
      } catch (error) {
        showError(error.message.includes(blob.name) ? error.message : `${blob.name}: ${error.message}`);
      }
      waiting.remove();
    });
  }
  $("text").focus();
}

async function send() {
  if ($("checking").firstChild) {
    await attaching;
    if ($("errors").firstChild) return; // the question may be about a file that was refused
  }
  if (running || isEmpty(chat.draft)) return;
  ask(chat.turns.length, chat.draft);
  chat.draft = { text: "", files: [] };
  chat.saveDraft();
  showDraft();
}

async function openChat() {
  $("composer").inert = true;
  await stop();
  await attaching;
  if (!location.hash) history.replaceState(null, "", `#${store.newId()}`);
  const opened = await store.Chat.open(location.hash.slice(1));
  if (opened.id !== location.hash.slice(1)) return; // the user has gone on to another
  chat = opened;
  showDraft();
  showTurns().forEach((update, number) => {
    const { answer } = chat.turns[number];
    if (answer.state === "incomplete" || !answer.html) render(answer).then(() => keepingEndInView(update));
  });
  $("composer").inert = false;
  $("text").focus();
}

async function showChats() {
  const chats = await store.listChats();
  const list = $("chats").querySelector("ul");
  list.replaceChildren();
  for (const { id, title, saved } of chats) {
    const row = add(list, "li", { className: "row" });
    add(row, "a", { href: `#${id}`, textContent: title, dir: "auto", onclick: () => $("chats").close() });
    add(row, "span", { className: "note", textContent: new Date(saved).toLocaleDateString() });
    const remove = async () => {
      if (!confirm(`Delete "${title}" and its files for good?`)) return;
      if (id === chat.id) await stop();
      await store.deleteChat(id);
      if (id === chat.id) location.replace(`#${store.newId()}`);
      row.remove();
      $("chats").querySelector("button").focus();
    };
    addButton(row, "Delete", remove, { ariaLabel: `Delete ${title}` });
  }
  $("chats").showModal();
}

async function connect() {
  try {
    $("model").textContent = await server.modelName();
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
store.events.addEventListener("failed", () => {
  showError("This browser cannot save the chat. Delete earlier chats, or allow this site to store data.");
});
store.events.addEventListener("changed", async ({ detail: id }) => {
  if (id !== chat?.id || running) return;
  await chat.load();
  showTurns();
});

$("access").onsubmit = (event) => {
  event.preventDefault();
  server.useKey($("key").value);
  connect();
};
$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
// Send and Stop are one button, so the second half of a double click would undo the first.
$("send").onclick = ({ detail: clicks }) => clicks < 2 && (running ? stop() : send());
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
  offerUndo("The last chat is kept under Chats.", () => (location.hash = id));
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

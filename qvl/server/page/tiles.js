// Shows a message's files as tiles.

import { add, addButton } from "./elements.js";
import { chosenPages } from "./server.js";

const KINDS = { video: "video", audio: "sound", lost: "not saved, so the model no longer sees it" };
const MS_AFTER_TYPING = 300; // before the server is asked about a choice of pages
const MS_FOR_CHECK = 3000; // a server that takes longer gets the message unchecked, which Stop can then end

function addTile(parent, use, message, chat, onChange) {
  const { name } = use;
  const file = chat.files.get(use.id) ?? { kind: "lost" };
  const tile = add(parent, "figure", { className: "tile", use });
  const picture = add(tile, "img", { alt: "", hidden: true });
  const caption = add(tile, "figcaption", { className: "note row" });
  const problem = add(tile, "div", { className: "note failed", role: "alert" });
  const pages = use.pages && !onChange ? `pages ${use.pages}` : `${file.count} pages`;
  const about = file.count > 1 ? pages : KINDS[file.kind];
  add(caption, "span", { textContent: about ? `${name} (${about})` : name });

  async function showPages() {
    const asked = use.pages;
    const { preview, fault = "" } = asked && file.url ? await chosenPages(file, asked) : file;
    if (asked !== use.pages) return;
    if (preview) picture.src = preview;
    picture.hidden = !preview;
    problem.textContent = fault;
  }
  showPages();
  if (!picture.src && !use.pages && !file.fault) picture.remove();
  if (!onChange) return;

  const focusText = () => parent.closest("form").querySelector("textarea").focus();
  if (file.count > 1) {
    let timer;
    const oninput = ({ target }) => {
      use.pages = target.value.trim();
      onChange();
      clearTimeout(timer);
      timer = setTimeout(showPages, MS_AFTER_TYPING);
    };
    const onkeydown = (event) => void (event.key === "Enter" && (event.preventDefault(), focusText()));
    add(caption, "input", { value: use.pages, placeholder: "All, or 1-3", ariaLabel: `Pages of ${name}`, oninput, onkeydown });
  }
  const remove = () => {
    message.files = message.files.filter((other) => other !== use);
    tile.remove();
    focusText();
    onChange(use.id);
  };
  addButton(caption, "×", remove, { ariaLabel: `Remove ${name}` });
}

// With `onChange`, a file can be removed and a document's pages chosen. It is given a removed file's id.
// Tiles that are there already stay, since the user may be typing in one.
export function showTiles(parent, message, chat, onChange) {
  [...parent.children].filter(({ use }) => !message.files.includes(use)).forEach((tile) => tile.remove());
  for (const use of message.files.slice(parent.children.length)) addTile(parent, use, message, chat, onChange);
}

// Returns what is wrong with a message's choices of pages.
export async function faultsOf({ files }, chat) {
  const known = files.filter(({ id }) => chat.files.has(id));
  const checked = Promise.all(known.map(({ id, pages }) => chosenPages(chat.files.get(id), pages)));
  const choices = await Promise.race([checked, new Promise((resolve) => setTimeout(resolve, MS_FOR_CHECK, []))]);
  return choices.map(({ fault }) => fault).filter(Boolean);
}

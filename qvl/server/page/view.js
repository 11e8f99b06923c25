// Builds the elements of a chat. The only HTML that enters the page is the server's rendering of Markdown.

import { add, addButton, addCopyButton, sendOnEnter } from "./elements.js";
import { saidIn } from "./store.js";
import { showTiles } from "./tiles.js";

function addQuestion(parent, turn, chat, askAgain) {
  const question = add(parent, "div", { className: "question" });
  showTiles(add(question, "div", { className: "tiles" }), turn, chat);
  add(question, "div", { className: "text", dir: "auto", textContent: turn.text });
  const editButton = addButton(add(question, "div", { className: "actions changes" }), "Edit", edit);

  function edit() {
    const edited = { files: structuredClone(turn.files) };
    const form = add(parent, "form", { className: "question" });
    const tiles = add(form, "div", { className: "tiles" });
    const show = () => showTiles(tiles, edited, chat, (removed) => removed && chat.detach(removed));
    form.take = (use) => (edited.files.push(use), show()); // a file that is pasted or dropped here
    show();
    const field = add(form, "textarea", { value: turn.text, dir: "auto", ariaLabel: "Your edited message" });
    const actions = add(form, "div", { className: "actions" });
    const cancel = () => {
      form.replaceWith(question);
      editButton.focus();
      edited.files.forEach(({ id }) => chat.detach(id));
    };
    addButton(actions, "Cancel", cancel);
    addButton(actions, "Send", null, { type: "submit" });
    sendOnEnter(field);
    form.onkeydown = ({ key }) => void (key === "Escape" && cancel());
    form.onsubmit = (event) => {
      event.preventDefault();
      askAgain(Object.assign(edited, { text: field.value }), form);
    };
    question.replaceWith(form);
    field.focus();
  }
}

// Draws boxes and points, which are in the pixels of the original picture, on its preview.
function addMarks(parent, { marks, preview, size: [width, height] }) {
  const draw = (within, tag, attributes) => {
    const element = within.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return element;
  };
  const scale = Math.min(640 / width, 480 / height);
  const labels = marks.map(({ label }) => label).join(", ");
  const frame = { viewBox: `0 0 ${width} ${height}`, width: width * scale, height: height * scale };
  const svg = draw(parent, "svg", { ...frame, class: "marks", role: "img", "aria-label": `Marked on the picture: ${labels}` });
  const letter = 15 / scale;
  draw(svg, "image", { href: preview, width, height, preserveAspectRatio: "none" });
  for (const { label, box, point } of marks) {
    const [x, y, right, bottom] = box ?? point;
    if (box) draw(svg, "rect", { x, y, width: right - x, height: bottom - y });
    else draw(svg, "circle", { cx: x, cy: y, r: letter / 3 });
    const anchor = x > width * 0.7 ? { x: right ?? x, "text-anchor": "end" } : { x };
    draw(svg, "text", { ...anchor, y: Math.max(y - letter / 3, letter), "font-size": letter }).textContent = label;
  }
}

// Replaces only the blocks that have changed, so that the others keep their selection and focus while an answer grows.
function showText(element, { text, html }) {
  const { content } = Object.assign(document.createElement("template"), { innerHTML: html ?? "" });
  if (text && !html) add(content, "div", { className: "text", textContent: text });
  const blocks = [...content.children];
  blocks.forEach((block, number) => {
    const old = element.children[number];
    if (old?.source === block.outerHTML) return;
    const holder = add(element, "div", { source: block.outerHTML });
    const scrollLeft = old?.firstChild.scrollLeft;
    holder.append(block);
    old?.replaceWith(holder);
    block.scrollLeft = scrollLeft;
    for (const wide of holder.querySelectorAll("pre, table")) wide.tabIndex = 0; // so that arrow keys scroll it
    for (const code of holder.querySelectorAll("pre")) code.after(addCopyButton(holder, () => code.textContent, "Copy code"));
  });
  while (element.children.length > blocks.length) element.lastChild.remove();
}

const HEADINGS = { stopped: "Stopped.", incomplete: "This answer is incomplete.", refused: "This message was not sent." };

// Adds a turn, and returns the function that brings its answer up to date. `askAgain` is given the message and any edit's form.
export function addTurn(parent, turn, chat, askAgain) {
  const { answer } = turn;
  const element = add(parent, "div", { className: "turn" });
  addQuestion(element, turn, chat, askAgain);
  const body = add(element, "div", { className: "answer" });
  const details = add(body, "details");
  add(details, "summary", { textContent: "Reasoning" });
  const reasoning = add(details, "div", { className: "text", dir: "auto" });
  const words = add(body, "div", { className: "words markdown", dir: "auto" });
  const drawing = add(body, "div");
  const progress = add(body, "progress", { ariaLabel: "Reading" });
  const note = add(body, "div");
  const warnings = add(body, "div", { className: "note failed text warnings" });
  const actions = add(body, "div", { className: "actions" });
  const copy = addCopyButton(actions, () => saidIn(turn).text, "Copy answer");
  const again = addButton(actions, "", () => askAgain(turn), { className: "small changes again" });

  function update() {
    const { state } = answer;
    body.dataset.state = state;
    details.hidden = !answer.reasoning;
    reasoning.textContent = answer.reasoning;
    const shown = saidIn(turn);
    showText(words, shown);
    if (drawing.source !== shown.drawing) {
      drawing.replaceChildren();
      if ((drawing.source = shown.drawing)) addMarks(drawing, shown.drawing);
    }
    progress.hidden = state !== "running" || Boolean(answer.text || answer.reasoning);
    if (answer.read) progress.value = answer.read;
    const heading = state === "incomplete" && !answer.text && !answer.reasoning ? "No answer came." : HEADINGS[state];
    const kept = answer.earlier && state !== "running" && "The earlier answer stays.";
    note.textContent = [heading, answer.note, kept].filter(Boolean).join(" ");
    note.className = ["incomplete", "refused"].includes(state) ? "status failed" : "status note";
    warnings.textContent = answer.warnings.join("\n");
    for (const each of [words, drawing, warnings]) each.hidden = !each.firstChild;
    actions.hidden = state === "running";
    copy.hidden = !shown.text;
    again.textContent = state === "finished" ? "Regenerate" : "Retry";
  }
  update();
  return update;
}

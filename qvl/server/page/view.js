// Builds the elements of a chat. The only HTML that enters the page is the server's rendering of Markdown.

export function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// The second half of a double click is ignored, since another button may have moved under the pointer by then.
export const onFirstClick = (action) => ({ detail: clicks }) => void (clicks < 2 && action?.());

export function addButton(parent, textContent, action, properties = {}) {
  const onclick = onFirstClick(action);
  return add(parent, "button", { type: "button", className: "small", textContent, onclick, ...properties });
}

function addCopyButton(parent, text, ariaLabel) {
  const button = addButton(parent, "Copy", copy, { ariaLabel });
  async function copy() {
    if (navigator.clipboard) await navigator.clipboard.writeText(text());
    else {
      // A page that comes over plain HTTP from another machine has only the older way.
      document.oncopy = (event) => (event.clipboardData.setData("text/plain", text()), false);
      document.execCommand("copy");
      document.oncopy = null;
    }
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  }
  return button;
}

const KINDS = { video: "video", audio: "sound", lost: "not saved, so the model no longer sees it" };

// Shows a message's files. With `onChange`, a file can be removed and a document's pages chosen. It is given a removed id.
export function showTiles(parent, message, chat, onChange) {
  parent.replaceChildren();
  for (const use of message.files) {
    const { name } = use;
    const { kind, count, preview } = chat.files.get(use.id) ?? { kind: "lost" };
    const tile = add(parent, "figure", { className: "tile" });
    if (preview) add(tile, "img", { src: preview, alt: "" });
    const caption = add(tile, "figcaption", { className: "note row" });
    const pages = use.pages && !onChange ? `pages ${use.pages}` : `${count} pages`;
    const about = count > 1 ? pages : KINDS[kind];
    add(caption, "span", { textContent: about ? `${name} (${about})` : name });
    if (!onChange) continue;
    const focusText = () => parent.closest("form").querySelector("textarea").focus();
    if (count > 1) {
      const oninput = ({ target }) => ((use.pages = target.value.trim()), onChange());
      const onkeydown = (event) => void (event.key === "Enter" && (event.preventDefault(), focusText()));
      const ariaLabel = `Pages of ${name}`;
      add(caption, "input", { value: use.pages, placeholder: "All, or 1-3", ariaLabel, oninput, onkeydown });
    }
    const remove = () => {
      message.files = message.files.filter((other) => other !== use);
      showTiles(parent, message, chat, onChange);
      focusText();
      onChange(use.id);
    };
    addButton(caption, "×", remove, { ariaLabel: `Remove ${name}` });
  }
}

// Enter sends, and Shift+Enter starts a new line.
export function sendOnEnter(field) {
  field.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    field.form.requestSubmit();
  };
}

function addQuestion(parent, turn, chat, askAgain) {
  const question = add(parent, "div", { className: "question" });
  showTiles(add(question, "div", { className: "tiles" }), turn, chat);
  add(question, "div", { className: "text", dir: "auto", textContent: turn.text });
  const editButton = addButton(add(question, "div", { className: "actions changes" }), "Edit", edit);

  function edit() {
    const edited = { files: structuredClone(turn.files) };
    const form = add(parent, "form", { className: "question" });
    showTiles(add(form, "div", { className: "tiles" }), edited, chat, () => {});
    const field = add(form, "textarea", { value: turn.text, dir: "auto", ariaLabel: "Your edited message" });
    const actions = add(form, "div", { className: "actions" });
    const cancel = () => (form.replaceWith(question), editButton.focus());
    addButton(actions, "Cancel", cancel);
    addButton(actions, "Send", null, { type: "submit" });
    sendOnEnter(field);
    form.onkeydown = ({ key }) => void (key === "Escape" && cancel());
    form.onsubmit = (event) => {
      event.preventDefault();
      askAgain({ ...edited, text: field.value });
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

// Adds a turn, and returns the function that brings its answer up to date. `askAgain` is given the message to ask.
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
  const copy = addCopyButton(actions, () => answer.text, "Copy answer");
  const again = addButton(actions, "", () => askAgain(turn), { className: "small changes again" });

  function update() {
    const { state } = answer;
    body.dataset.state = state;
    details.hidden = !answer.reasoning;
    reasoning.textContent = answer.reasoning;
    showText(words, answer);
    if (answer.drawing && !drawing.firstChild) addMarks(drawing, answer.drawing);
    progress.hidden = state !== "running" || Boolean(answer.text || answer.reasoning);
    if (answer.read) progress.value = answer.read;
    const heading = state === "incomplete" && !answer.text && !answer.reasoning ? "No answer came." : HEADINGS[state];
    note.textContent = [heading, answer.note].filter(Boolean).join(" ");
    note.className = ["incomplete", "refused"].includes(state) ? "status failed" : "status note";
    warnings.textContent = answer.warnings.join("\n");
    for (const each of [words, drawing, warnings]) each.hidden = !each.firstChild;
    actions.hidden = state === "running";
    copy.hidden = !answer.text;
    again.textContent = state === "finished" ? "Regenerate" : "Retry";
  }
  update();
  return update;
}

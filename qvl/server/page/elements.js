// Builds the page's plain elements.

export function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// The second half of a double click is ignored, since another button may have moved under the pointer by then.
export const onFirstClick = (action) => ({ detail: clicks }) => void (clicks < 2 && action?.());

export function addButton(parent, textContent, action, properties = {}) {
  const onclick = onFirstClick(action);
  return add(parent, "button", { type: "button", className: "small", textContent, onclick, ...properties });
}

export function addCopyButton(parent, text, ariaLabel) {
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

// Enter sends, and Shift+Enter starts a new line.
export function sendOnEnter(field) {
  field.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    field.form.requestSubmit();
  };
}

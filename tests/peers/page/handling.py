"""What the page's tests do in a browser, and the scripts with which they watch or hinder it."""

BACKSPACE, TAB, ENTER, SHIFT, CONTROL, ESCAPE, END, RIGHT = (
    "\ue003\ue004\ue007\ue008\ue009\ue00c\ue010\ue014"  # WebDriver's keys
)
HAND_OVER = """
const [kind, data] = arguments;
const files = new DataTransfer();
files.items.add(new File([Uint8Array.from(atob(data), (each) => each.charCodeAt(0))], "<i>a</i>"));
const event = new Event(kind, { bubbles: true, cancelable: true });
return document.activeElement.dispatchEvent(Object.assign(event, { dataTransfer: files, clipboardData: files }));
"""
COUNT_STORED = """
const resultOf = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
return resultOf(indexedDB.open("qvl")).then((stores) =>
  Promise.all([...stores.objectStoreNames].map((n) => resultOf(stores.transaction(n).objectStore(n).count()))));
"""
REFUSE_FILES = """
const put = IDBObjectStore.prototype.put;
IDBObjectStore.prototype.put = function (...all) {
  return this.name === "files" && !window.hasRoom ? this.transaction.abort() : put.apply(this, all);
};
"""
# Keeps the named store busy for two seconds, so that a write to it has to wait.
SLOW_DISK = """
const [name] = arguments;
return new Promise((begun) => (indexedDB.open("qvl").onsuccess = ({ target }) => {
  const [store, end] = [target.result.transaction(name, "readwrite").objectStore(name), Date.now() + 2000];
  const keepBusy = () => Date.now() < end && (store.count().onsuccess = keepBusy);
  keepBusy();
  begun();
}));
"""
# From now on, requests that match get no answer until `release()`, as from a server that hangs.
HANG = """
const [plain, pattern] = [window.fetch.bind(window), new RegExp(arguments[0])];
const released = new Promise((resolve) => (window.release = resolve));
window.fetch = (to, how) => !pattern.test(to) ? plain(to, how) : new Promise((resolve, reject) => {
  window.isHung = true;
  how.signal?.addEventListener("abort", reject);
  if (how.signal?.aborted) reject();
  released.then(() => resolve(plain(to, how)));
});
"""


def written(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return [folder / name for name in files]


def keys(page, *pressed):
    from selenium.webdriver import ActionChains

    ActionChains(page.driver).send_keys(*pressed).perform()


def draft(page):
    return page.last("#text").get_property("value")


def titles(page):
    page.last("#earlier").click()
    page.last("#chats[open]")
    listed = page.texts("#chats a")
    keys(page, ESCAPE)
    return listed


def two_tabs(visit, page):
    """Opens the page's chat in another tab too. Returns the function that goes to the first (0) or the second (1)."""
    tabs = [page.driver.current_window_handle]
    visit(page.driver.current_url)
    tabs.append(page.driver.current_window_handle)
    return lambda number: page.driver.switch_to.window(tabs[number])

// Requests, and putting the server's HTML in the page without disturbing what the user is doing.

export const $ = (selector, root = document) => root.querySelector(selector);
export const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];

export function unanswered() {
  throw new Error("Snaffle does not answer. Is snaffle web still running?");
}

// Returns a response that is not an error. The error that it throws has a `status` if the server answered.
export async function request(method, path, body, signal) {
  const headers = { authorization: `Bearer ${localStorage.token}`, "content-type": "application/json" };
  const text = JSON.stringify(body, (key, value) => (typeof value === "string" ? value.toWellFormed() : value));
  const response = await fetch(path, { method, headers, body: text, signal }).catch(unanswered);
  if (response.ok) return response;
  throw Object.assign(new Error((await response.json().catch(unanswered)).error), { status: response.status });
}

export const api = async (method, path, body) => (await request(method, path, body)).json().catch(unanswered);

export function on(type, selector, handler) {
  document.addEventListener(type, (event) => {
    const element = event.target.closest?.(selector);
    if (element) handler(element, event);
  });
}

export function toast(text, level = "info") {
  const note = Object.assign(document.createElement("div"), { className: `toast ${level}`, textContent: text });
  const shelf = $("#toasts");
  shelf.append(note);
  if (shelf.children.length > 3) shelf.firstChild.remove();
  note.onclick = () => getSelection().isCollapsed && note.remove();
  setTimeout(() => note.remove(), level === "error" ? 12000 : 4000);
}

export const complain = (error) => toast(error.message, "error");

const sources = new WeakMap();
const folds = new Map();
on("click", "details[id] > summary", ({ parentNode }) => folds.set(parentNode.id, !parentNode.open));

export function parse(html) {
  const template = Object.assign(document.createElement("template"), { innerHTML: html });
  const elements = [...template.content.children];
  for (const element of elements) sources.set(element, element.outerHTML);
  for (const fold of $$("details[id]", template.content)) fold.open = folds.get(fold.id) ?? fold.open;
  return elements;
}

// A child that the server sent the same before is left alone, with its focus, selection and input.
export function sync(container, html) {
  const focused = container.contains(document.activeElement) && document.activeElement.id;
  const old = new Map([...container.children].map((child) => [sources.get(child) ?? child.outerHTML, child]));
  const wanted = parse(html).map((fresh) => {
    const same = old.get(sources.get(fresh));
    old.delete(sources.get(fresh));
    return same ?? fresh;
  });
  const kept = new Set(wanted);
  for (const child of [...container.children]) if (!kept.has(child)) child.remove();
  wanted.forEach((child, index) => {
    if (container.children[index] !== child) container.insertBefore(child, container.children[index]);
  });
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

// Runs `job` once more if it is asked for while it runs, and never twice at a time.
export function coalesced(job) {
  let running = false;
  let again = false;
  return async () => {
    again = true;
    if (running) return;
    running = true;
    while (again) {
      again = false;
      await job().catch(complain);
    }
    running = false;
  };
}

// What every view has: the drawer, the theme, dialogs, and forms and buttons that call the API.
import { $, $$, api, complain, on, toast } from "./dom.js";
import { fill, restore } from "./drafts.js";
import { connect, live } from "./live.js";
import "./sidebar.js";

const root = document.documentElement;

function report(form, text, level) {
  const outcome = form && $(".outcome", form);
  if (!outcome) return text && toast(text, level);
  outcome.textContent = text;
  outcome.className = `outcome ${level}`;
}

// `data-api="POST /path"` on a form or a button. The answer may say where to go and what to show.
async function perform(element, body, form) {
  if (element.ariaBusy === "true") return;
  const [method, path] = element.dataset.api.split(" ");
  element.ariaBusy = "true";
  report(form, "", "");
  try {
    const answer = await api(method, path, body);
    // The stream may have taken the element out of the page by now, so this does not wait for "answered".
    const settled = body.choice === "later" ? [] : $$("[data-keep]", element.closest(".approval") ?? element);
    for (const field of settled) fill(field, field.defaultValue);
    form?.closest("dialog")?.close();
    for (const secret of form ? $$("[type=password]", form) : []) secret.value = "";
    const announce = () => element.dispatchEvent(new CustomEvent("answered", { bubbles: true, detail: answer }));
    const next = element.dataset.then?.replace("{id}", answer.id) ?? answer.location;
    if (next) {
      sessionStorage.toast = answer.message ?? "";
      announce();
      return location.assign(next);
    }
    report(form, answer.message ?? "", "ok");
    announce();
  } catch (error) {
    report(form, error.message, "error");
  } finally {
    element.ariaBusy = null;
  }
}

on("submit", "form[data-api]", (form, event) => {
  event.preventDefault();
  const body = Object.fromEntries(new FormData(form, event.submitter));
  for (const { name, value } of $$("[type=number]", form)) body[name] = value ? Number(value) : null;
  perform(form, body, form);
});
on("keydown", "form[data-api] :is(input, select, textarea)", ({ form }, event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.preventDefault(), form.requestSubmit();
});
on("click", "button[data-api]", (button, event) => {
  // The second click of a double one could land on the next approval, unread.
  if (event.detail > 1 || (button.dataset.confirm && !confirm(button.dataset.confirm))) return;
  perform(button, JSON.parse(button.dataset.body ?? "{}"));
});
on("keydown", ".index a", (link, event) => {
  const links = $$("a", link.parentNode);
  const next = links[links.indexOf(link) + { ArrowDown: 1, ArrowUp: -1 }[event.key]];
  if (next) event.preventDefault(), next.focus();
});
on("click", "[data-dialog]", (button) => {
  const dialog = $(button.dataset.dialog);
  $("form", dialog)?.reset();
  dialog.showModal();
});
on("click", "dialog [data-close]", (button) => button.closest("dialog").close());
on("click", "[popover] :is(a, button)", (item) => item.closest("[popover]").hidePopover());
on("click", "[data-copy]", (button) => {
  navigator.clipboard.writeText($("pre", button.parentNode).textContent).then(() => toast("Copied."), complain);
});

on("click", "#theme", () => {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = dark ? "light" : "dark";
});

function drawer(open) {
  document.body.classList.toggle("drawer", open);
  $("#menu").ariaExpanded = open;
  $("main").inert = open;
  $(open ? "#sidebar a" : "#menu").focus();
}
on("click", "#menu", () => drawer(true));
on("click", "#scrim", () => drawer(false));
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && document.body.classList.contains("drawer")) drawer(false);
});

live.addEventListener("update", ({ detail: { state } }) => {
  restore();
  if (!state) return;
  document.title = `${state.waiting ? "● " : ""}${state.title || "New session"} · Snaffle`;
  $("#new-title").defaultValue = state.title;
});

$(".index [aria-current]")?.scrollIntoView({ block: "center" });
if (sessionStorage.toast) toast(sessionStorage.toast);
delete sessionStorage.toast;

const modules = { new: "composer", chat: "chat", trajectory: "trajectory", plugins: "graph", tools: "tools" };
if (modules[root.dataset.view]) await import(`./${modules[root.dataset.view]}.js`);
connect();
root.dataset.ready = "";

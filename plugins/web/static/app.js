// What every view has: the sidebar, the theme, dialogs, and forms and buttons that call the API.
import { $, $$, api, complain, on, sync, toast } from "./dom.js";
import { connect, cursor, live } from "./live.js";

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
    form?.closest("dialog")?.close();
    for (const secret of form ? $$("[type=password]", form) : []) secret.value = "";
    const next = element.dataset.then?.replace("{id}", answer.id) ?? answer.location;
    if (next) {
      sessionStorage.toast = answer.message ?? "";
      return location.assign(next);
    }
    if (answer.html) {
      sync($(element.dataset.target), answer.html);
      $(element.dataset.target).scrollIntoView({ block: "nearest", behavior: "smooth" });
    }
    report(form, answer.message ?? "", "ok");
    element.dispatchEvent(new CustomEvent("answered", { bubbles: true, detail: answer }));
  } catch (error) {
    report(form, error.message, "error");
  } finally {
    element.ariaBusy = null;
  }
}

on("submit", "form[data-api]", (form, event) => {
  event.preventDefault();
  perform(form, Object.fromEntries(new FormData(form, event.submitter)), form);
});
on("keydown", "form[data-api] textarea", ({ form }, event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
on("click", "button[data-api]", (button, event) => {
  // The second click of a double one could land on the next approval, unread.
  if (event.detail > 1 || (button.dataset.confirm && !confirm(button.dataset.confirm))) return;
  perform(button, JSON.parse(button.dataset.body ?? "{}"));
});
on("click", "[data-dialog]", (button) => $(button.dataset.dialog).showModal());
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

let searching;
on("input", "#search", (input) => {
  clearTimeout(searching);
  searching = setTimeout(() => {
    cursor.q = input.value.trim();
    $("#sessions").ariaBusy = "true";
    connect();
  }, 200);
});
on("click", "#older", (button) => {
  cursor.count = button.value;
  connect();
});

live.addEventListener("update", ({ detail }) => {
  if (detail.regions?.sessions !== undefined) $("#sessions").ariaBusy = null;
  if (detail.state) document.title = `${detail.state.waiting ? "● " : ""}${detail.state.title} · Snaffle`;
});

$(".index [aria-current]")?.scrollIntoView({ block: "center" });
if (sessionStorage.toast) toast(sessionStorage.toast);
delete sessionStorage.toast;

const modules = { new: "./chat.js", chat: "./chat.js", trajectory: "./trajectory.js", plugins: "./graph.js" };
if (modules[root.dataset.view]) await import(modules[root.dataset.view]);
connect();
root.dataset.ready = "";

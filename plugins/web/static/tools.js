// A tool's form: reads its controls as JSON, runs the call, and follows the tool's schema.
import { $, $$, api, coalesced, on, parse, request, sync, unanswered } from "./dom.js";
import { live } from "./live.js";

const form = $("#call");
const address = (path = "") => `/ui/tools/${document.body.dataset.item}${path}${location.search}`;

const membersOf = (group) => $$("[data-kind]", group).filter((it) => it.parentNode.closest("[data-kind]") === group);
const isItem = (control) => control.parentNode.closest("[data-kind]")?.dataset.kind === "array";
const textOf = (field) => (field.dataset.kind === "text" ? field.value : field.value.trim());
const isFilled = (control) =>
  "given" in control.dataset ||
  ("value" in control ? textOf(control) !== "" : membersOf(control).some((it) => isItem(it) || isFilled(it)));

function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

// Returns JSON text, or nothing for a control that is left out. The text of a number is never parsed, which
// could round it. `complete` is for running: it gives required blanks a value, and refuses what is not JSON.
function encode(control, complete) {
  const { kind, name } = control.dataset;
  const isRoot = !control.parentNode.closest("[data-kind]");
  // What a logged call lacked stays out until it is typed.
  const needed = complete && "required" in control.dataset && !("logged" in form.dataset);
  if (!(isRoot || needed || isItem(control) || isFilled(control))) return;
  if (kind === "object" || kind === "array") {
    const members = membersOf(control).map((it) => [JSON.stringify(it.dataset.name), encode(it, complete)]);
    const given = members.filter(([, json]) => json).map(([key, json]) => (kind === "array" ? json : `${key}:${json}`));
    return kind === "array" ? `[${given}]` : `{${given}}`;
  }
  const text = textOf(control).toWellFormed();
  if (kind === "text") return JSON.stringify(text);
  if (isRoot) return text || "{}";
  if (!text || isJson(text)) return text;
  if (!complete) return JSON.stringify(text);
  control.focus();
  throw new Error(`${name} is not valid JSON. A string goes in double quotes.`);
}

const filled = (complete) => ({ arguments: encode($("[data-kind]", form), complete) });

function say(text, level = "") {
  Object.assign($(".outcome", form), { textContent: text, className: `outcome ${level}` });
}

async function* updates(body, signal) {
  const response = await request("POST", address(), body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read().catch(unanswered)).done; ) {
    const frames = (rest + piece.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) yield JSON.parse(frame.slice("data: ".length));
  }
}

let running;

async function run() {
  if (running) return;
  const started = Date.now();
  const tick = () => say(`Running for ${Math.round((Date.now() - started) / 1000)} s…`, "pending");
  const clock = setInterval(tick, 1000);
  running = new AbortController();
  [$("#halt").hidden, $("#run").ariaBusy] = [false, "true"];
  for (const id of ["#result", "#progress"]) sync($(id), "");
  tick();
  try {
    for await (const { output, html, error } of updates(filled(true), running.signal)) {
      if (error) throw new Error(error);
      if (output) sync($("#progress"), output);
      if (!html) continue;
      sync($("#result"), html);
      $("#result").scrollIntoView({ block: "nearest", behavior: "smooth" });
    }
    say("");
    if (!$("#result [data-job]")) sync($("#progress"), "");
  } catch (error) {
    say(running.signal.aborted ? "Stopped." : error.message, "error");
  } finally {
    clearInterval(clock);
    if (document.activeElement === $("#halt")) $("#run").focus();
    [running, $("#halt").hidden, $("#run").ariaBusy] = [null, true, null];
  }
}

// The values go back into the new controls by name.
const follow = coalesced(async () => {
  let sent, html;
  do {
    sent = filled(false);
    ({ html } = await api("POST", address("/form"), sent));
  } while (sent.arguments !== filled(false).arguments);
  const focused = document.activeElement.dataset.name;
  $("#controls").replaceChildren(...parse(html));
  $$("[data-name]", form).find((control) => control.dataset.name === focused)?.focus();
});

if (form) {
  let schema = $("#schema pre").textContent;
  live.addEventListener("update", () => {
    const now = $("#schema pre")?.textContent ?? schema;
    if (now !== schema) follow();
    schema = now;
  });
  form.onsubmit = (event) => (event.preventDefault(), run());
  // From its first edit on, a blank field is left out like any other.
  form.oninput = ({ target }) => "required" in target.dataset || delete target.dataset.given;
  $("#halt").onclick = () => running.abort();
  addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.preventDefault(), run();
  });
  on("click", "[data-add]", (button) => {
    button.before($("template", button).content.cloneNode(true));
    $("input, select, textarea, button", button.previousElementSibling).focus();
  });
  on("click", "[data-remove]", ({ parentNode: item }) => {
    $(":scope > [data-add]", item.parentNode).focus();
    item.remove();
  });
}

// The box in which messages and slash commands are typed, and the files that go with them.
import { $, $$, api, complain, on, sync, toast } from "./dom.js";
import { fill, recall, recallFiles, remember, rememberFiles } from "./drafts.js";
import { cursor, live } from "./live.js";
import { offer } from "./offers.js";

const MAX_FILES = 5 * 2 ** 20;
const form = $("#composer");
const input = $("#message");
const { session } = document.body.dataset;
const plan = $("#plan");
let files = [];
let acknowledged = 0;

function setText(text) {
  fill(input, text);
  offer();
}

function setFiles(wanted) {
  files = wanted;
  const chips = files.map((file) => {
    const chip = Object.assign(document.createElement("button"), { type: "button" });
    chip.append(Object.assign(document.createElement("span"), { textContent: file.name }));
    chip.ariaLabel = chip.title = `Remove ${file.name}`;
    chip.onclick = () => setFiles(files.filter((other) => other !== file));
    if (/\.(png|jpe?g|gif|webp)$/i.test(file.name)) {
      chip.prepend(Object.assign(new Image(), { alt: "", src: `data:image/png;base64,${file.data}` }));
    }
    return chip;
  });
  $("#files").replaceChildren(...chips);
  return rememberFiles(files).catch(() => {});
}

const base64 = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.lastIndexOf(",") + 1));
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Attach files, not folders.`));
    reader.readAsDataURL(file);
  });

async function attach(chosen) {
  for (const file of [...chosen]) {
    if (files.reduce((size, { data }) => size + data.length * 0.75, file.size) > MAX_FILES) {
      toast(`${file.name} is not attached: a message takes 5 MiB of files. Put it in the workspace.`, "error");
    } else {
      await base64(file).then((data) => setFiles([...files, { name: file.name, data }]), complain);
    }
  }
}

function giveBack({ unsent, files: more = [] }) {
  setText([...unsent, input.value].filter(Boolean).join("\n\n"));
  setFiles([...more, ...files]);
}

function showOutput(html) {
  $("#output").hidden = !html;
  sync($("#output > div"), html ?? "");
}

const model = () => $("#model").value.trim() || null;
const choices = () => ({ model: model(), workspace: $("#workspace")?.value });

function show(answer) {
  if (answer.session && !session) {
    for (const field of $$("[data-keep]:not(#message)")) remember(field.dataset.keep, null);
    remember("plan", null);
    sessionStorage.output = answer.output ?? "";
    return location.assign(`/sessions/${answer.session}`);
  }
  $("#model").value = answer.model;
  $("#model").dispatchEvent(new Event("input", { bubbles: true }));
  showOutput(answer.output);
  form.dispatchEvent(new Event("sent"));
}

// A command may take long, so the box is free meanwhile.
async function command(text, typed) {
  if (typed) setText("");
  try {
    show(await api("POST", `/ui/sessions/${session || "new"}/say`, { text, ...choices() }));
  } catch (error) {
    complain(error);
    if (typed) giveBack({ unsent: [text] });
  }
}

// Until a message is acknowledged it is noted as an attempt, which lets the server know it if it comes again.
async function deliver(body) {
  const what = JSON.stringify([body.text, body.workspace, body.files.map(({ name }) => name)]);
  const earlier = JSON.parse(recall("attempt"));
  const id = session || crypto.randomUUID().replaceAll("-", "").slice(-16);
  const attempt = earlier?.what === what ? earlier : { what, id, after: Math.max(cursor.after, acknowledged) };
  remember("attempt", JSON.stringify(attempt));
  for (let tries = 0; ; tries++) {
    const unless_after = tries || attempt === earlier ? attempt.after : null;
    try {
      const answer = await api("POST", `/ui/sessions/${attempt.id}/say`, { ...body, unless_after });
      remember("attempt", null);
      if (session) acknowledged = answer.seq;
      if (answer.duplicate && !tries) toast("That message had already arrived, so it was not sent again.");
      return answer;
    } catch (error) {
      if (error.status) {
        if (unless_after === null) remember("attempt", null);
        throw error;
      }
      if (tries === 2) throw new Error(`${error.message} Send the message again: it will not run twice.`);
      await new Promise((resolve) => setTimeout(resolve, 500));
    }
  }
}

async function send(steer) {
  const [text, sent] = [input.value, files];
  if (!(text.trim() || sent.length) || form.ariaBusy === "true") return;
  if (/^\/[a-z][a-z0-9_-]*(\s|$)/.test(text)) return command(text, true);
  form.ariaBusy = "true";
  try {
    const answer = await deliver({ text, files: sent, steer, plan: !session && plan?.checked, ...choices() });
    setText(input.value.startsWith(text) ? input.value.slice(text.length) : input.value);
    await setFiles(files.filter((file) => !sent.includes(file)));
    if (!session) {
      sessionStorage.typed = input.value;
      setText("");
    }
    show(answer);
  } catch (error) {
    complain(error);
  } finally {
    form.ariaBusy = null;
  }
}

const stop = () => api("POST", `/api/sessions/${session}/stop`).then(giveBack, complain);

form.onsubmit = (event) => {
  event.preventDefault();
  send(true);
  input.focus();
};
input.onkeydown = (event) => {
  // Safari ends the composition before the Enter that confirms it, and tells only by this key code.
  if (event.isComposing || event.keyCode === 229) return;
  if (event.key === "Enter" && !event.shiftKey && !matchMedia("(pointer: coarse)").matches) {
    event.preventDefault();
    send(!event.altKey);
  }
};
on("keydown", "body", (_, event) => {
  if (event.key !== "Escape" || event.isComposing || !form.classList.contains("busy")) return;
  // Esc first closes or clears whatever is open.
  if (!$("dialog[open], :popover-open, .drawer, #search:focus:not(:placeholder-shown)")) stop();
});
on("click", "#later", () => {
  send(false);
  input.focus();
});
on("click", "#stop", (_, event) => event.detail > 1 || stop());
on("click", "#retry", (_, event) => {
  if (event.detail <= 1) api("POST", `/api/sessions/${session}/resume`, { model: model() }).catch(complain);
});
on("click", "[data-command]", (button, event) => event.detail > 1 || command(button.dataset.command));
on("click", "#plan", (_, event) => {
  if (!session) return remember("plan", plan.checked ? "yes" : null);
  event.preventDefault(); // The stream says when the mode has changed.
  command(plan.checked ? "/plan" : "/plan off");
});
on("click", "#output > button", () => showOutput(""));
on("click", ".queued button", ({ value }, event) => {
  if (event.detail <= 1) api("DELETE", `/api/sessions/${session}/queue/${value}`).then(giveBack, complain);
});
on("answered", ".approval", () => input.focus());

on("click", "#attach", () => $("#picker").click());
on("change", "#picker", (picker) => attach(picker.files).then(() => (picker.value = "")));
on("paste", "body", (_, event) => {
  // A file manager offers the files' names as text too. An office program offers a picture of its rich text.
  const { types, files } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && types.some((type) => /html|rtf/.test(type)))) return;
  event.preventDefault();
  attach(files);
});
for (const type of ["dragover", "drop"]) {
  on(type, "body", (_, event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (type === "drop") attach(event.dataTransfer.files);
  });
}

let announced = $("#model").value;
live.addEventListener("update", ({ detail: { state } }) => {
  if (!state) return;
  form.classList.toggle("busy", state.busy);
  input.placeholder = state.busy ? "Steer this turn, or queue the next" : "Message";
  if (plan) plan.checked = state.planning;
  if (state.model !== announced) announced = $("#model").value = state.model;
});

// The page that started this session hands over a command's answer, and what was typed after the message.
showOutput(sessionStorage.output);
setText(sessionStorage.typed || input.value);
delete sessionStorage.output;
delete sessionStorage.typed;
if (plan && !session) plan.checked = Boolean(recall("plan"));
const restoreFiles = () => recallFiles().then(setFiles, () => {});
addEventListener("pageshow", ({ persisted }) => persisted && restoreFiles());
await restoreFiles();

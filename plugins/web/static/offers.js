// The menu above the message box, which completes a /command or an @file.
import { $, $$, api, coalesced, on } from "./dom.js";

const [input, menu] = [$("#message"), $("#offers")];
const beforeCursor = () => input.value.slice(Math.max(input.selectionEnd - 1000, 0), input.selectionEnd);
const bare = (mention) => mention.replace('"', "").toLowerCase();
let replaced = "";

function show(buttons, typed = "") {
  const chosen = $(":focus", menu)?.value; // The server may answer after an arrow key was pressed.
  replaced = typed;
  menu.replaceChildren(...buttons);
  menu.hidden = !buttons.length;
  if (chosen) (buttons.find(({ value }) => value === chosen) ?? input).focus();
}

function button(value) {
  const made = Object.assign(document.createElement("button"), { type: "button", value });
  made.append(Object.assign(document.createElement("span"), { className: "mono", textContent: value }));
  return made;
}

const offerFiles = coalesced(async () => {
  const text = beforeCursor();
  const workspace = $("#workspace")?.value ?? document.body.dataset.workspace;
  // Sending the message will say what is wrong with the workspace or the server.
  const { typed, offers = [] } = await api("POST", "/ui/mentions", { text, workspace }).catch(() => ({}));
  if (text === beforeCursor()) show(offers.map(button), typed);
});

export function offer() {
  const [mention] = beforeCursor().match(/@("[^"\n]*|\S*)$/) ?? [];
  if (/^\/\S*$/.test(input.value)) {
    const commands = [...$("#commands").content.cloneNode(true).children];
    show(commands.filter(({ value }) => value.startsWith(input.value)), input.value);
  } else if (mention) {
    // Until the server answers, Tab must not take an offer that no longer fits.
    show([...menu.children].filter(({ value }) => bare(value).startsWith(bare(mention))), mention);
    offerFiles();
  } else show([]);
}

function choose(value) {
  const end = replaced.startsWith("/") ? input.value.length : input.selectionEnd;
  input.focus();
  input.setRangeText(value.endsWith("/") ? value : `${value} `, end - replaced.length, end, "end");
  show([]);
  input.dispatchEvent(new Event("input", { bubbles: true }));
}

input.addEventListener("input", offer);
input.addEventListener("click", offer);
on("click", "#offers button", ({ value }) => choose(value));
// On the form, so that Esc closes the menu before the page can take it for Stop.
$("#composer").addEventListener("keydown", (event) => {
  if (menu.hidden || event.isComposing) return;
  const stops = [...$$("button", menu), input];
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) stops.at((stops.indexOf(event.target) + step) % stops.length).focus();
  else if (event.key === "Tab" && !event.shiftKey && stops.includes(event.target)) {
    choose((event.target === input ? stops[0] : event.target).value);
  } else if (event.key === "Escape") show([]), input.focus();
  else return;
  event.preventDefault();
  event.stopPropagation();
});
input.addEventListener("keyup", ({ key }) => /^(ArrowLeft|ArrowRight|Home|End)$/.test(key) && offer());

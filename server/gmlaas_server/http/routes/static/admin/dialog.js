// One key: its use, its limits and what can be done to it. With no key, the form creates one.
import { call } from "./api.js";
import { STATES, budget, date, element, find, number, rate, setText } from "./text.js";

const dialog = find("#key");
const form = find("#limits");
const QUESTIONS = {
  clear: "Forget the flags and evidence against this key?",
  reset: "Give this key its whole budget again?",
  rotate: "Replace this key's secret? The old one stops working at once.",
  erase: "Erase the items kept for this key? A copy can then no longer be traced to it.",
  revoke: "Revoke this key for good?",
};
const DONE = { clear: "Cleared.", reset: "Renewed.", rotate: "Replaced.", erase: "Erased.", revoke: "Revoked." };

let shown = null; // the key, or null while one is being created
let opened = 0; // a slow reply must not fill the dialog of another key
let saved = {}; // the form as it was filled, so that only edits are sent
let unconfirmed = null; // an action that got no answer

export const openId = () => (dialog.open ? shown?.id : undefined);

export function openDialog(key, server) {
  opened++;
  unconfirmed = null;
  for (const name of ["budget", "rate"]) {
    form.elements[name].placeholder = `server's: ${server[name]}`;
  }
  const models = new Set([...server.models, ...(key?.models ?? [])]);
  form.elements.models.replaceChildren(...[...models].map((name) => new Option(name)));
  setText(find("#outcome"), "");
  fillForm(key);
  showKey(key);
  dialog.showModal();
}

export function closeDialog() {
  dialog.close();
}

export function showKey(key) {
  const changed = key === null || JSON.stringify(key) !== JSON.stringify(shown);
  shown = key;
  setText(find("#key-title"), key ? key.name : "New key");
  for (const part of dialog.querySelectorAll(".existing")) part.hidden = key === null;
  if (key === null) return;
  for (const button of find("#actions").children) {
    button.disabled = key.revoked && button.dataset.action !== "erase";
  }
  if (unconfirmed === "revoke" && key.revoked) setText(find("#outcome"), DONE.revoke);
  if (changed) {
    showFacts(key);
    showHours(key.hours);
  }
}

function showFacts(key) {
  const months = Object.entries(key.months).sort().reverse().slice(0, 3);
  const facts = {
    Id: key.id,
    State: STATES[key.status],
    "Last used": key.last_used === null ? "never" : date(key.last_used),
    Budget: budget(key) + (key.renews ? `, renews ${date(key.renews)}` : ""),
    Rate: rate(key) + (key.burst ? `, ${number(key.burst)} at once` : ""),
    Queries: months.map(([month, queries]) => `${number(queries)} in ${month}`).join(", ") || "none",
    Altered: key.altered ? `${number(key.altered)} of ${number(key.queries)} answers` : "none",
    Suspicion: key.suspicions.map(explain).join("\n") || "not judged",
  };
  const entries = Object.entries(facts).flatMap(([name, text]) => [element("dt", name), element("dd", text)]);
  find("#facts").replaceChildren(...entries);
}

function explain({ model, action, level, flagged, flagged_at, why }) {
  const when = flagged_at ? ` ${date(flagged_at)}` : "";
  const standing = flagged ? `flagged${when} (action: ${action})` : `${Math.floor(100 * level)}%`;
  return `${model}: ${standing}.${why && ` ${why}.`}`;
}

function showHours(hours) {
  const most = Math.max(1, ...hours.map((hour) => hour.queries));
  const rows = hours.toReversed().map((hour) => {
    const start = new Date(1000 * hour.start).toLocaleString([], { weekday: "short", hour: "numeric", minute: "2-digit" });
    const bar = Object.assign(element("progress"), { value: hour.queries / most });
    const refused = Object.entries(hour.refused).map(([reason, count]) => `${number(count)} ${reason}`);
    const cells = [start, number(hour.queries), bar, refused.join(", ")];
    return element("tr", ...cells.map((cell) => element("td", cell)));
  });
  find("#hours tbody").replaceChildren(...rows);
  setText(find("#hours caption"), rows.length ? "The last 24 hours" : "No request in the last 24 hours");
}

function fillForm(key) {
  const fields = form.elements;
  fields.name.value = key?.name ?? "";
  for (const name of ["budget", "rate", "burst"]) {
    fields[name].value = key?.limits.own.includes(name) ? key.limits[name] : "";
  }
  fields.expires.value = key?.expires ? new Date(1000 * key.expires).toISOString().replace(".000", "") : "";
  for (const option of fields.models.options) option.selected = Boolean(key?.models?.includes(option.value));
  fields.trusted.checked = Boolean(key?.trusted);
  saved = readForm();
}

// An empty field is null: the server's limit, no expiry, or all models.
function readForm() {
  const fields = form.elements;
  const text = (name) => fields[name].value.trim() || null;
  const models = [...fields.models.selectedOptions].map((option) => option.value);
  return {
    name: text("name"),
    budget: text("budget"),
    rate: text("rate"),
    burst: text("burst") && Number(text("burst")),
    expires: text("expires"),
    models: models.length ? models : null,
    trusted: fields.trusted.checked,
  };
}

async function send(action, done, ...request) {
  const turn = opened;
  unconfirmed = null;
  setText(find("#outcome"), "Sending…");
  let outcome = done;
  let key;
  try {
    key = await call(...request);
  } catch (error) {
    // Only a 4xx says that nothing happened. After a timeout or a proxy's 504, it may have.
    const refused = error.status < 500;
    outcome = refused ? `Not done: ${error.message}` : `No answer (${error.message}). It may still have been done.`;
    if (!refused && turn === opened) unconfirmed = action;
  }
  if (turn !== opened || !dialog.open) {
    if (!key || key.key) alert(`${outcome} ${key?.key ?? ""}`); // a failure or a secret must not be lost
    return;
  }
  setText(find("#outcome"), outcome);
  if (!key) return;
  if (key.key) {
    find("#secret").hidden = false;
    setText(find("#secret code"), key.key);
    dialog.scrollTo(0, 0);
  }
  if (action === "save") fillForm(key);
  showKey(key);
  dialog.dispatchEvent(new CustomEvent("changed", { detail: key }));
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const edits = Object.entries(readForm()).filter(([name, value]) => JSON.stringify(value) !== JSON.stringify(saved[name]));
  const [done, path, method] = shown ? ["Saved.", `keys/${shown.id}`, "PATCH"] : ["Created.", "keys", "POST"];
  const save = find("button", form);
  save.disabled = true; // a second press would create a second key
  await send("save", done, path, method, Object.fromEntries(edits));
  save.disabled = false;
});

find("#actions").addEventListener("click", ({ target }) => {
  const action = target.dataset.action;
  if (action && confirm(`${QUESTIONS[action]}\n\n${shown.id} ${shown.name}`)) {
    send(action, DONE[action], `keys/${shown.id}/${action}`, "POST");
  }
});

find("#close").addEventListener("click", closeDialog);
dialog.addEventListener("close", () => {
  shown = null;
  find("#secret").hidden = true;
  for (const part of ["#secret code", "#key-title", "#facts", "#hours tbody"]) find(part).replaceChildren();
  form.reset();
});

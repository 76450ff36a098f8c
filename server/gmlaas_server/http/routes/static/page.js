// Polls /admin/keys. Whatever comes from the server is set as text, never as markup.
const POLL_MS = 2000;
const TIMEOUT_MS = 10000;
const ORDER = ["flagged", "active", "revoked"];

const find = (selector, root = document) => root.querySelector(selector);
const number = (value) => value.toLocaleString("en", value < 1 ? { maximumSignificantDigits: 2 } : {});
const percent = (share) => share.toLocaleString("en", { style: "percent", maximumSignificantDigits: 2 });

let adminKey = null; // in memory alone, so a reload signs out
let latest = 0; // a slow reply must not overwrite a newer one, or outlive signing out
let timer;
const shown = new Map(); // by key id: its row, and the last count with its time

async function call(path, method = "GET") {
  const options = { method, headers: { authorization: `Bearer ${adminKey}` } };
  const response = await fetch(path, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({ detail: `status ${response.status}` }));
  throw Object.assign(new Error(detail), { status: response.status });
}

async function refresh() {
  clearTimeout(timer);
  if (adminKey === null) return;
  const turn = ++latest;
  const { keys, error } = await call("keys").catch((error) => ({ error }));
  if (turn !== latest) return;
  if (error?.status === 401) return signOut("That is not the admin key.");
  find("#problem").textContent = error ? `Out of date: ${error.message}. Trying again.` : "";
  find("#keys").classList.toggle("stale", Boolean(error));
  if (keys) showKeys(keys);
  timer = setTimeout(refresh, POLL_MS);
}

function stateOf(key) {
  return key.revoked ? "revoked" : key.suspicions.some((each) => each.flagged) ? "flagged" : "active";
}

function showKeys(keys) {
  const groups = ORDER.map((state) => keys.filter((key) => stateOf(key) === state));
  find("#totals").textContent = groups.map((group, i) => `${group.length} ${ORDER[i]}`).join(", ");
  const rows = groups.flat().map(rowOf);
  const body = find("tbody");
  // Rows stay in place unless their order changes, which keeps focus and selection.
  if (rows.length !== body.rows.length || rows.some((row, i) => row !== body.rows[i])) {
    body.replaceChildren(...rows);
  }
  showSignedIn(true);
}

function rowOf(key) {
  const before = shown.get(key.id);
  const row = before?.row ?? newRow(key);
  const time = performance.now();
  const pace = before ? (1000 * (key.queries - before.queries)) / (time - before.time) : 0;
  shown.set(key.id, { row, queries: key.queries, time });

  const level = key.suspicions[0]?.level;
  const texts = {
    name: key.name,
    id: key.id,
    state: stateOf(key),
    queries: number(key.queries),
    pace: pace > 0 ? `${number(Math.ceil(pace))}/s now` : "",
    altered: number(key.altered),
    share: key.altered && key.queries ? `${percent(key.altered / key.queries)} of answers` : "",
    throttled: number(key.throttled),
    rate: key.rate === null ? "no limit" : `limit ${number(key.rate)}/s`,
    budget: key.budget === null ? "no limit" : `${number(key.queries)} of ${number(key.budget)}`,
    level: level === undefined ? "not judged" : `${Math.floor(100 * level)}%`,
    why: key.suspicions.map(explain).filter(Boolean).join("\n"),
  };
  for (const [name, text] of Object.entries(texts)) {
    const cell = find(`.${name}`, row);
    if (cell.textContent !== text) cell.textContent = text;
  }
  const spent = key.budget ? key.queries / key.budget : 1;
  Object.assign(find(".spent", row), { hidden: key.budget === null, value: spent });
  Object.assign(find(".evidence", row), { hidden: level === undefined, value: level ?? 0 });
  find(".clear", row).disabled = key.revoked; // a plug-in may keep records but show no suspicion
  find(".revoke", row).disabled = key.revoked;
  row.dataset.state = stateOf(key);
  return row;
}

function explain({ model, action, flagged, flagged_at, why }) {
  if (!flagged) return why && `${model}: ${why}.`;
  const when = flagged_at ? ` ${new Date(1000 * flagged_at).toLocaleString()}` : "";
  return `${model}: flagged${when} (action: ${action}).${why && ` ${why}.`}`;
}

function newRow({ id, name }) {
  const row = find("#row").content.firstElementChild.cloneNode(true);
  const questions = { clear: `Forget the evidence against key ${id}?`, revoke: `Revoke key ${id} for good?` };
  for (const [action, question] of Object.entries(questions)) {
    find(`.${action}`, row).addEventListener("click", async () => {
      if (!confirm(`${question}\n\n${name}`)) return;
      await call(`keys/${id}/${action}`, "POST").catch((error) => alert(`Cannot ${action}: ${error.message}`));
      refresh();
    });
  }
  return row;
}

function showSignedIn(signedIn) {
  find("#sign-in").hidden = signedIn;
  find("#keys").hidden = find("#sign-out").hidden = !signedIn;
}

function signOut(problem) {
  adminKey = null;
  latest++;
  shown.clear();
  find("tbody").replaceChildren();
  find("#totals").textContent = "";
  find("#problem").textContent = problem;
  showSignedIn(false);
}

find("#sign-out").addEventListener("click", () => signOut(""));
find("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  adminKey = find("#admin-key").value.trim();
  event.target.reset();
  refresh();
});

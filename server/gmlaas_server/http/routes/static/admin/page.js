// Signing in, choosing which keys to list, and polling those alone.
import { call, findKeys, isSignedIn, useKey } from "./api.js";
import { closeDialog, openDialog, openId, showKey } from "./dialog.js";
import { clearRows, showRows, shownIds } from "./table.js";
import { STATES, find, number, setText, sum } from "./text.js";

const POLL_MS = 2000;
const TYPING_MS = 250;
const PAGE = 50;

const filters = find("#filters");
const known = new Map(); // the listed keys, by id
let server; // its models and default limits
let view = { sort: "status", order: "asc", offset: 0 };
let listed = false; // whether the rows follow the view
let counts = null; // by status, at the last poll
let latest = 0; // a slow reply must not overwrite a newer one, or outlive signing out
let timer;

const findInView = () => {
  const chosen = [...new FormData(filters)].filter(([, value]) => value);
  return findKeys({ ...Object.fromEntries(chosen), ...view, limit: PAGE });
};

async function refresh() {
  clearTimeout(timer);
  if (!isSignedIn()) return;
  const turn = ++latest;
  const { reply, error } = await poll().then((reply) => ({ reply }), (error) => ({ error }));
  if (turn !== latest) return;
  if (error?.status === 401) return signOut("That is not the admin key.");
  for (const place of ["#problem", "#stale"]) {
    setText(find(place), error ? `Out of date: ${error.message}. Trying again.` : "");
  }
  find("#keys").classList.toggle("stale", Boolean(error));
  if (reply) show(reply);
  timer = setTimeout(refresh, POLL_MS);
}

async function poll() {
  server ??= await call("server");
  if (!listed) return { page: await findInView() };
  const ids = [...new Set([...shownIds(), openId()])].filter(Boolean);
  const page = await findKeys(ids.length ? { ids: ids.join(",") } : { limit: 0 });
  const reply = { page };
  if (sum(Object.values(page.counts)) > sum(Object.values(counts))) reply.longer = await findInView();
  if (page.counts.flagged > counts.flagged) {
    reply.newest = await findKeys({ status: "flagged", sort: "suspicion", order: "desc", limit: 1 });
  }
  return reply;
}

function show({ page, longer, newest }) {
  if (!listed) {
    known.clear();
    clearRows();
    addRows(page);
    listed = true;
  }
  if (longer) addRows(longer);
  for (const key of page.keys) {
    if (known.has(key.id)) known.set(key.id, key);
    if (key.id === openId()) showKey(key);
  }
  showRows([...known.values()], page.now);
  if (newest?.keys.length) {
    const others = page.counts.flagged - counts.flagged - 1;
    setText(find("#news span"), `Newly flagged${others ? `, with ${others} more` : ""}: ${newest.keys[0].name}`);
    find("#news").hidden = false;
  }
  counts = page.counts;
  const present = Object.keys(STATES).filter((state) => counts[state]);
  setText(find("#totals"), present.map((state) => `${number(counts[state])} ${STATES[state]}`).join(", ") || "No keys");
  showSignedIn(true);
}

// Keys that are new go at the end of a page that has room.
function addRows({ keys, total }) {
  for (const key of keys) if (known.size < PAGE && !known.has(key.id)) known.set(key.id, key);
  const range = `${number(view.offset + 1)} to ${number(view.offset + known.size)} of ${number(total)}`;
  setText(find("#range"), known.size ? range : "No key matches");
  find("#previous").disabled = view.offset === 0;
  find("#next").disabled = view.offset + PAGE >= total;
}

function changeView(changes, delay = 0) {
  view = { ...view, offset: 0, ...changes };
  listed = false;
  latest++;
  for (const button of document.querySelectorAll("[data-sort]")) {
    button.parentElement.ariaSort = button.dataset.sort === view.sort ? `${view.order}ending` : null;
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, delay);
}

function showSignedIn(signedIn) {
  find("#sign-in").hidden = signedIn;
  for (const part of document.querySelectorAll(".signed-in")) part.hidden = !signedIn;
}

function signOut(problem) {
  useKey(null);
  latest++;
  known.clear();
  clearRows();
  closeDialog();
  find("#news").hidden = true;
  for (const place of ["#totals", "#news span"]) setText(find(place), "");
  setText(find("#problem"), problem);
  showSignedIn(false);
}

find("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(find("#admin-key").value.trim());
  event.target.reset();
  changeView({});
});
find("#sign-out").addEventListener("click", () => signOut(""));
find("#new-key").addEventListener("click", () => openDialog(null, server));
find("#key").addEventListener("changed", refresh);
find("#keys tbody").addEventListener("click", ({ target }) => {
  if (!getSelection().toString()) openDialog(known.get(target.closest("tr").dataset.id), server);
});
find("#keys thead").addEventListener("click", ({ target }) => {
  const { sort, first = "desc" } = target.dataset;
  if (sort) changeView({ sort, order: sort !== view.sort ? first : view.order === "asc" ? "desc" : "asc" });
});
filters.addEventListener("input", () => changeView({}, TYPING_MS));
filters.addEventListener("submit", (event) => {
  event.preventDefault();
  changeView({});
});
find("#previous").addEventListener("click", () => changeView({ offset: Math.max(0, view.offset - PAGE) }));
find("#next").addEventListener("click", () => changeView({ offset: view.offset + PAGE }));
find("#news button").addEventListener("click", () => {
  find("#news").hidden = true;
  filters.reset();
  filters.elements.status.value = "flagged";
  changeView({ sort: "suspicion", order: "desc" });
  scrollTo(0, 0);
});

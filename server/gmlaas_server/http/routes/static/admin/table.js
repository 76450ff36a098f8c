// The list of keys. Rows are chosen and ordered only when the operator asks, so none moves under the pointer.
import { STATES, ago, budget, find, number, rate, setText, sum } from "./text.js";

const body = find("#keys tbody");
const rows = new Map(); // by key id

export const shownIds = () => [...rows.keys()];

export function clearRows() {
  rows.clear();
  body.replaceChildren();
}

// Updates the rows of these keys in place, and adds any new ones at the end.
export function showRows(keys, now) {
  for (const key of keys) {
    if (!rows.has(key.id)) {
      rows.set(key.id, body.appendChild(find("#row").content.firstElementChild.cloneNode(true)));
    }
    fill(rows.get(key.id), key, now);
  }
}

function fill(row, key, now) {
  const level = key.suspicions[0]?.level;
  const texts = {
    name: key.name,
    id: key.id,
    state: STATES[key.status],
    trusted: key.trusted ? "trusted" : "",
    "last-used": ago(key.last_used, now),
    recent: number(sum(key.hours.map((hour) => hour.queries))),
    refused: number(sum(key.hours.flatMap((hour) => Object.values(hour.refused)))),
    altered: number(key.altered),
    budget: budget(key),
    rate: rate(key),
    level: level === undefined ? "–" : `${Math.floor(100 * level)}%`,
  };
  for (const [name, text] of Object.entries(texts)) setText(find(`.${name}`, row), text);
  Object.assign(row.dataset, { id: key.id, state: key.status });
}

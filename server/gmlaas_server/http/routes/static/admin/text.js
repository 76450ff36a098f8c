// How figures are worded. Whatever comes from the server is set as text, never as markup.
export const find = (selector, root = document) => root.querySelector(selector);
export const number = (value) => value.toLocaleString("en");
export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const date = (seconds) => new Date(1000 * seconds).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const STATES = { flagged: "flagged", spent: "budget spent", expired: "expired", revoked: "revoked", active: "active" };

// Text that has not changed is left alone, which keeps a selection.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

export function ago(seconds, now) {
  if (seconds === null) return "never";
  for (const [unit, length] of [["day", 86400], ["hour", 3600], ["minute", 60]]) {
    const count = Math.floor((now - seconds) / length);
    if (count >= 1) return new Intl.RelativeTimeFormat("en").format(-count, unit);
  }
  return "just now";
}

export function budget(key) {
  if (key.budget === null) return "unlimited";
  return `${number(key.budget - key.remaining)} of ${number(key.budget)}${key.renews ? " this month" : ""}`;
}

export const rate = (key) => (key.limits.rate === "off" ? "no rate limit" : key.limits.rate);

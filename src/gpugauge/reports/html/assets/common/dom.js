"use strict";
// The scripts of these folders become one, in the order that page.py lists them.

const byId = (id) => document.getElementById(id);

/** Children that are strings become text, never markup. Those that are false or unknown are left out. */
function element(tag, properties, ...children) {
  const { style, ...others } = properties;
  const made = Object.assign(document.createElement(tag), others);
  Object.assign(made.style, style);
  made.append(...children.flat().filter(Boolean));
  return made;
}

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** A list of headings and values, without those whose value is unknown. */
function factList(facts) {
  const known = facts.filter(([, value]) => value !== undefined && value !== null);
  return element(
    "dl",
    {},
    known.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]),
  );
}

const shareBar = (share) =>
  element("span", { className: "bar" }, element("i", { style: { width: `${100 * share}%` } }));

/** Makes many items one stop for the Tab key, among which the arrow keys move. */
function moveByArrows(items, first = 0) {
  items.forEach((item, at) => {
    item.setAttribute("tabindex", at === first ? 0 : -1);
    item.addEventListener("keydown", (event) => {
      const next = items[at + { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key]];
      if (!next) return;
      event.preventDefault();
      item.setAttribute("tabindex", -1);
      next.setAttribute("tabindex", 0);
      next.focus();
    });
  });
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const largest = (values) => values.reduce((a, b) => Math.max(a, b ?? a), -Infinity);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b ?? a), Infinity);
const sum = (values) => values.reduce((a, b) => a + b, 0);

/** Adds to a map's total for a key. */
const addTo = (totals, key, amount) => totals.set(key, (totals.get(key) ?? 0) + amount);
const largestFirst = (totals) => [...totals].sort(([, a], [, b]) => b - a);

/** The first index from `low` to `high` for which `holds` is true, given that it stays true. */
function firstIndex(low, high, holds) {
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (holds(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

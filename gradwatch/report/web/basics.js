// What every script of a page uses. Users' text enters the document through these, as text nodes alone.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Names that wrap between one another, and a long one between its parts.
function dotted(names) {
  const word = (name) => html("span", { class: "word" }, ...name.split(/(?=\.[^*])/).flatMap((part) => [html("wbr", {}), part]).slice(1));
  return html("code", {}, ...names.split(" ").flatMap((name) => [" ", word(name)]).slice(1));
}

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const greatest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const nearest = (items, distance) => items.reduce((best, item) => (distance(item) < distance(best) ? item : best), items[0]);
const hasModifier = (event) => event.altKey || event.ctrlKey || event.metaKey;

const number = (value) => value.toLocaleString("en");
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const stepsPhrase = (first, last) => (first === last ? `step ${number(first)}` : `steps ${number(first)} to ${number(last)}`);

// In the data, "NaN" stands for any value that is not finite, and null for one that is unknown.
function figure(value, digits = 3) {
  if (typeof value !== "number") return value ?? "";
  const isPlain = !value || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e4);
  return isPlain ? String(Number(value.toPrecision(digits))) : value.toExponential(digits - 2);
}
const percent = (value) => (typeof value === "number" && value >= 1e-5 ? `${figure(100 * value)}%` : figure(value));

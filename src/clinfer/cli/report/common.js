// The data, what is selected, and the only two functions that make elements. Strings always become text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const profile = JSON.parse(byId("data").textContent);
const kernels = profile.kernels.map((kernel, index) => ({
  ...kernel,
  number: index + 1,
  share: kernel.ms / (profile.kernel_ms || 1),
  intensity: kernel.nbytes ? kernel.flops / kernel.nbytes : 0,
}));
const byCost = [...kernels].sort((a, b) => b.ms - a.ms);

const view = { selected: byCost[0], operator: null, text: "" };
const listeners = [];

function change(changes) {
  Object.assign(view, changes);
  listeners.forEach((listener) => listener(changes));
}

function isShown(kernel) {
  const words = [kernel.operator, kernel.schedule, ...kernel.layers].join(" ").toLowerCase();
  return (view.operator === null || kernel.operator === view.operator) && words.includes(view.text.toLowerCase());
}

const operators = new Map();
for (const kernel of kernels) operators.set(kernel.operator, (operators.get(kernel.operator) ?? 0) + kernel.share);
const ranking = [...operators.keys()].sort((a, b) => operators.get(b) - operators.get(a));
const COLOURS = ["#3572d6", "#d9730d", "#12917a", "#b04fc4", "#d6455d", "#7d8a12", "#1596c4", "#96633a"];
const colourOf = (operator) => COLOURS[ranking.indexOf(operator)] ?? "#808894";

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS(byId("timeline").namespaceURI, tag), attributes, children);

function swatch(operator) {
  const element = html("span", { class: "swatch" });
  element.style.background = colourOf(operator);
  return element;
}

// Unlike replaceChildren(...children), this takes any count.
function replace(parent, children) {
  parent.replaceChildren();
  for (const child of children) parent.append(child);
}

const definitions = (pairs) =>
  pairs.map(([term, value]) => html("div", {}, html("dt", {}, term), html("dd", {}, value)));

const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const shapeOf = (kernel) => kernel.shape.join("×") || "scalar";
const duration = (ms) => (ms && ms < 0.1 ? `${threeDigits(1000 * ms)} µs` : `${threeDigits(ms)} ms`);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function scaled(value, step, units) {
  const power = Math.min(units.length - 1, Math.floor(Math.log(Math.max(value, 1)) / Math.log(step)));
  return `${threeDigits(value / step ** power)} ${units[power]}`;
}
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB"]);

function tooltip(kernel) {
  const headline = `#${kernel.number} ${kernel.operator} ${shapeOf(kernel)}: ${duration(kernel.ms)}`;
  return svg("title", {}, [headline, ...kernel.layers].join("\n"));
}

"use strict";
// The tree explorer. Only the lines in view exist as elements, so a tree's size hardly matters.
// Names come from users' data, so they only ever become text nodes.
const [LEFT, COLUMN, NUMBER, COVER, GAIN, FIELDS] = [0, 1, 2, 3, 4, 5];
const LINE_PIXELS = 24, SPARE_LINES = 10, FIRST_LEVELS = 3;
const element = (id) => document.getElementById(id);
const forest = JSON.parse(element("forest").textContent);
let nodes, opened, lines;

const field = (node, which) => nodes[node * FIELDS + which];
const short = (value) => Number(value.toPrecision(5)).toLocaleString("en-US", { maximumSignificantDigits: 5 });

function span(text, kind = "") {
  return Object.assign(document.createElement("span"), { textContent: text, className: kind });
}

function question(node) {
  const code = field(node, COLUMN), name = forest.columns[code >> 1], cut = field(node, NUMBER);
  // Only tabular columns can be missing.
  if (cut === Infinity && code & 1) return `${name} is present`;
  return `${name} ≤ ${short(cut)}${code & 1 || code >> 1 >= forest.tabular ? "" : " or missing"}`;
}

function lineOf({ node, depth }, at) {
  const isSplit = field(node, LEFT) >= 0, value = field(node, NUMBER);
  const line = document.createElement(isSplit ? "button" : "div");
  Object.assign(line.style, { top: `${at * LINE_PIXELS}px`, paddingLeft: `${8 + 18 * depth}px` });
  line.id = `node-${node}`;
  line.append(span(isSplit ? (opened[node] ? "▾" : "▸") : "·", "faint"));
  if (node) line.append(span(node % 2 ? "yes:" : "no:", "faint"));
  line.append(isSplit ? span(`${question(node)}?`) : span(`${value > 0 ? "+" : ""}${short(value)}`, value > 0 ? "up" : "down"));
  line.append(span(`cover ${short(field(node, COVER))}${isSplit ? `, gain ${short(field(node, GAIN))}` : ""}`, "faint"));
  if (isSplit) {
    line.setAttribute("aria-expanded", Boolean(opened[node]));
    line.onclick = () => {
      opened[node] ^= 1;
      list();
    };
  }
  return line;
}

function draw() {
  const view = element("view"), focused = document.activeElement.id;
  const first = Math.max(0, Math.floor(view.scrollTop / LINE_PIXELS) - SPARE_LINES);
  const shown = lines.slice(first, first + Math.ceil(view.clientHeight / LINE_PIXELS) + 2 * SPARE_LINES);
  element("lines").replaceChildren(...shown.map((line, at) => lineOf(line, first + at)));
  if (focused.startsWith("node-")) (element(focused) ?? view).focus({ preventScroll: true });
}

function list() {
  lines = [];
  for (const waiting = [{ node: 0, depth: 0 }]; waiting.length; ) {
    const line = waiting.pop(), left = field(line.node, LEFT), depth = line.depth + 1;
    lines.push(line);
    if (left >= 0 && opened[line.node]) waiting.push({ node: left + 1, depth }, { node: left, depth });
  }
  element("lines").style.height = `${lines.length * LINE_PIXELS}px`;
  element("count").textContent = `${lines.length.toLocaleString("en-US")} of ${opened.length.toLocaleString("en-US")} nodes`;
  draw();
}

function openLevel() {
  for (const { node } of lines) opened[node] = 1;
  list();
}

function openAll(state) {
  opened.fill(state);
  list();
}

function choose() {
  const text = atob(forest.trees[element("tree").selectedIndex].nodes), bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  nodes = new Float32Array(bytes.buffer);
  opened = new Uint8Array(nodes.length / FIELDS);
  element("view").scrollTop = 0;
  list();
  for (let level = 0; level < FIRST_LEVELS; level++) openLevel();
}

element("tree").append(...forest.trees.map((tree) => new Option(tree.title)));
element("tree").onchange = choose;
element("deeper").onclick = openLevel;
element("all").onclick = () => openAll(1);
element("none").onclick = () => openAll(0);
element("view").onscroll = draw;
choose();

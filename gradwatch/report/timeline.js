// Draws the timeline. Only one page of lanes is in the document at a time, and users' text enters as text nodes alone.
"use strict";

const LANES_PER_PAGE = 10;
const COLUMN = 22;
const TOP = 30, FLOOR = 112, MARKS = 125, HEIGHT = 150;
const KINDS = {
  backward: { name: "backward pass", shape: "M0 -5L5 4H-5Z" },
  clear: { name: "clear", shape: "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0 -9 0" },
  update: { name: "update", shape: "M-4 -4h8v8h-8Z" },
  read: { name: "read", shape: "M0 -5L5 0L0 5L-5 0Z" },
};
const FAULTS = {
  stale: { flag: "!", name: "stale gradient", meaning: "It holds gradient that was not meant for this step." },
  lost: { flag: "×", name: "lost gradient", meaning: "No update used this gradient." },
};

const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const data = JSON.parse(byId("data").textContent);
const state = { finding: null, page: 0, views: [], selected: null };

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function marksOf(lane) {
  return lane.marks.map(([order, step, kind, line, depth, fault, gap]) => ({ order, step, kind, line, depth, fault, gap }));
}

function matchingLanes() {
  const lanes = state.finding?.lanes.length ? state.finding.lanes.map((index) => data.lanes[index]) : data.lanes;
  const wanted = byId("filter").value.trim().toLowerCase();
  return lanes.filter((lane) => [lane.name, ...lane.names].some((name) => name.toLowerCase().includes(wanted)));
}

// The lanes on show share one axis, with a column for each event and extra room where events were left out.
// One call of step() or zero_grad() makes a mark in each lane, and these go in one column.
function layOut(views) {
  const marks = views.flatMap((view) => view.marks.map((mark) => ({ mark, view })));
  const columns = [];
  for (const { mark, view } of marks.sort((a, b) => a.mark.order - b.mark.order)) {
    const event = `${mark.step} ${mark.kind} ${mark.line}`, last = columns.at(-1);
    if (last?.event !== event || last.marks.has(view)) columns.push({ event, marks: new Map() });
    columns.at(-1).marks.set(view, mark);
  }
  let x = 0;
  for (const column of columns) {
    x += [...column.marks.values()].some((mark) => mark.gap) ? 3 * COLUMN : COLUMN;
    for (const mark of column.marks.values()) mark.x = x;
  }
  return x + 3 * COLUMN;
}

// Heights follow the order of the counts, not their size: a count of a million would flatten the first steps.
function heightScale(marks) {
  const depths = [...new Set([0, ...marks.map((mark) => mark.depth)])].sort((a, b) => a - b);
  const rise = Math.min(24, (FLOOR - TOP) / Math.max(1, depths.length - 1));
  return new Map(depths.map((depth, index) => [depth, FLOOR - index * rise]));
}

// A fault colours the gradient that it concerns: stale from its mark until the next clear, lost back to the last one.
function spreadFaults(marks) {
  marks.forEach((mark, index) => {
    const before = marks[index - 1];
    const isStillStale = before?.fill === "stale" && mark.depth >= before.depth && !mark.gap;
    mark.fill = mark.fault || (isStillStale ? "stale" : "");
    if (mark.fault !== "lost") return;
    for (let i = index - 1; i >= 0 && marks[i].depth > 0 && !marks[i].fill && !marks[i + 1].gap; i--) {
      marks[i].fill = "lost";
    }
  });
}

function drawHistory(picture, marks) {
  const heights = heightScale(marks);
  const bands = svg("g", {}), areas = svg("g", {}), labels = svg("g", {});
  const free = { step: 0, count: 0 };
  let stairs = "";
  const write = (row, x, y, text) => {
    if (x < free[row]) return;
    labels.append(svg("text", { class: row, x, y }, text));
    free[row] = x + 6.5 * text.length + 3;
  };
  marks.forEach((mark, index) => {
    const before = mark.gap ? undefined : marks[index - 1], next = marks[index + 1];
    const left = mark.x - COLUMN / 2, y = heights.get(mark.depth);
    const right = next && !next.gap ? next.x - COLUMN / 2 : left + COLUMN;
    if (mark.gap) {
      labels.append(svg("path", { class: "gap", d: `M${left - 24} 4V${HEIGHT - 4}m8 0V4` }));
    }
    if (before?.step !== mark.step) {
      areas.append(svg("path", { class: "tick", d: `M${left} 2V${HEIGHT}` }));
      write("step", left + 3, 12, `step ${number(mark.step)}`);
    }
    if (before?.step !== mark.step && state.finding?.steps.includes(mark.step)) {
      bands.append(svg("rect", { class: "band", x: left, y: -1, height: HEIGHT + 2, "data-step": mark.step }));
    }
    if (state.finding?.steps.includes(mark.step)) {
      bands.lastChild.setAttribute("width", right - bands.lastChild.getAttribute("x"));
    }
    if (mark.depth > 0) {
      areas.append(svg("rect", { class: `held ${mark.fill}`, x: left, y, width: right - left, height: FLOOR - y }));
      if (before?.depth !== mark.depth) write("count", left + 3, y - 4, number(mark.depth));
    }
    stairs += `${before ? `V${y}` : `M${left} ${mark.gap ? y : FLOOR}V${y}`}H${right}`;
  });
  picture.append(svg("g", { "aria-hidden": true }, bands, areas, svg("path", { class: "stairs", d: stairs }), labels));
}

function describe(mark) {
  const passes = `${number(mark.depth)} backward ${mark.depth === 1 ? "pass" : "passes"}`;
  const fault = mark.fault ? ` ${FAULTS[mark.fault].meaning}` : "";
  return `Step ${number(mark.step)}, ${KINDS[mark.kind].name}. After it, .grad holds ${passes}.${fault}`;
}

function shape(kind, fault, x, y) {
  return svg("path", { class: `shape ${kind} ${fault}`, d: KINDS[kind].shape, transform: `translate(${x} ${y})` });
}

function drawMark(view, mark, index) {
  const attributes = { class: "mark", id: `mark-${view.row}-${index}`, role: "option", "data-depth": mark.depth };
  mark.node = svg(
    "g",
    { ...attributes, "aria-selected": false, "aria-label": describe(mark) },
    svg("rect", { x: mark.x - COLUMN / 2, y: 16, width: COLUMN, height: HEIGHT - 18, rx: 3 }),
    shape(mark.kind, mark.fault, mark.x, MARKS),
  );
  if (mark.fault) mark.node.append(svg("text", { class: "flag", x: mark.x, y: HEIGHT - 6 }, FAULTS[mark.fault].flag));
  mark.node.addEventListener("click", () => select(view, index));
  return mark.node;
}

function drawLane(view, width) {
  const { lane, marks } = view;
  const counts = lane.counts.map((count) => html("small", {}, count));
  const label = html("div", { class: "label" }, html("code", {}, lane.name), ...counts);
  for (const [fault, { flag, name }] of Object.entries(FAULTS)) {
    if (marks.some((mark) => mark.fault === fault)) label.append(html("b", { class: fault }, `${flag} ${name}`));
  }
  const picture = svg("svg", { width, height: HEIGHT, role: "presentation" });
  spreadFaults(marks);
  drawHistory(picture, marks);
  marks.forEach((mark, index) => picture.append(drawMark(view, mark, index)));
  const attributes = { class: "lane", tabindex: 0, role: "listbox", "aria-orientation": "horizontal" };
  view.node = html("div", { ...attributes, "aria-label": lane.name }, picture);
  view.node.prepend(label);
  view.label = label;
  view.node.addEventListener("keydown", (event) => onKey(view, event));
  return view.node;
}

function draw() {
  const lanes = matchingLanes();
  const first = state.page * LANES_PER_PAGE;
  const shown = lanes.slice(first, first + LANES_PER_PAGE);
  state.views = shown.map((lane, row) => ({ lane, row, marks: marksOf(lane), index: -1 }));
  state.selected = null;
  const width = layOut(state.views);
  byId("lanes").replaceChildren(...state.views.map((view) => drawLane(view, width)));
  byId("detail").replaceChildren();
  byId("previous").hidden = byId("next").hidden = lanes.length <= LANES_PER_PAGE;
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + LANES_PER_PAGE >= lanes.length;
  byId("all").hidden = !state.finding;
  const range = `Lanes ${number(first + 1)} to ${number(first + shown.length)} of ${number(lanes.length)}`;
  const subject = state.finding ? `. The shaded steps are those of ${state.finding.rule}.` : "";
  byId("status").textContent = shown.length ? range + subject : "No lanes to show.";
}

function select(view, index) {
  view.node.focus({ preventScroll: true });
  const mark = view.marks[index];
  if (!mark) return;
  state.selected?.setAttribute("aria-selected", false);
  state.selected = mark.node;
  view.index = index;
  mark.node.setAttribute("aria-selected", true);
  view.node.setAttribute("aria-activedescendant", mark.node.id);

  const box = byId("lanes"), room = box.clientWidth - view.label.offsetWidth, left = box.scrollLeft;
  view.label.scrollIntoView({ block: "nearest" });
  box.scrollLeft = mark.x < left + COLUMN || mark.x > left + room - COLUMN ? mark.x - room / 2 : left;

  const [place, source, libraryPlace, librarySource] = data.lines[mark.line];
  const quote = (where, text) => [html("span", { class: "gw-place" }, where), ...(text ? [html("pre", {}, text)] : [])];
  const heading = html("p", {}, html("code", {}, view.lane.name), ": ", describe(mark));
  byId("detail").replaceChildren(heading, ...quote(place, source));
  if (libraryPlace) byId("detail").append(html("div", { class: "gw-library" }, "in ", ...quote(libraryPlace, librarySource)));
}

function onKey(view, event) {
  const last = view.marks.length - 1;
  const along = { ArrowLeft: view.index - 1, ArrowRight: view.index + 1, Home: 0, End: last }[event.key];
  const other = state.views[{ ArrowUp: view.row - 1, ArrowDown: view.row + 1 }[event.key]];
  if (event.altKey || event.ctrlKey || event.metaKey || (along === undefined && !other)) return;
  event.preventDefault();
  if (other) {
    const x = view.marks[view.index]?.x ?? 0;
    const nearest = other.marks.findIndex((mark) => mark.x >= x);
    select(other, nearest < 0 ? other.marks.length - 1 : nearest);
  } else {
    select(view, Math.max(0, Math.min(last, along)));
  }
}

function choose(button) {
  for (const other of document.querySelectorAll("[aria-pressed=true]")) other.setAttribute("aria-pressed", false);
  button?.setAttribute("aria-pressed", true);
  state.finding = button ? data.findings[button.dataset.finding] : null;
  state.page = 0;
  byId("filter").value = "";
  draw();
  const [view] = state.views;
  if (!state.finding || !view) return byId("filter").focus();
  byId("timeline").scrollIntoView();
  const isFirst = (mark) => mark.step === state.finding.first;
  const choices = [(mark) => isFirst(mark) && mark.fault, isFirst].map((test) => view.marks.findIndex(test));
  const index = choices.find((found) => found >= 0);
  select(view, index);
  if (index === undefined) byId("detail").textContent = `This lane has no event at step ${number(state.finding.first)}.`;
}

function drawLegend() {
  const entry = (symbol, text) => html("li", {}, svg("svg", { width: 18, height: 16, "aria-hidden": true }, symbol), text);
  const swatch = (fault) => svg("rect", { class: `held ${fault}`, width: 18, height: 16 });
  byId("legend").append(
    ...Object.entries(KINDS).map(([kind, { name }]) => entry(shape(kind, "", 9, 8), name)),
    entry(swatch(""), "gradient held"),
    ...Object.entries(FAULTS).map(([fault, { flag, name }]) => entry(swatch(fault), `${flag} ${name}`)),
    entry(svg("path", { class: "gap", d: "M5 0v16m8 0V0" }), "events left out"),
  );
}

function turnTo(page) {
  state.page = page;
  draw();
}

byId("filter").addEventListener("input", () => turnTo(0));
byId("previous").addEventListener("click", () => turnTo(state.page - 1));
byId("next").addEventListener("click", () => turnTo(state.page + 1));
byId("all").addEventListener("click", () => choose(null));
for (const button of document.querySelectorAll("[data-finding]")) button.addEventListener("click", () => choose(button));
drawLegend();
draw();

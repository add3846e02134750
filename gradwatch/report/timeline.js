// Draws the timeline. Only one page of lanes is in the document at a time, and users' text enters as text nodes alone.
"use strict";

const LANES_PER_PAGE = 10;
const TOP = 30, FLOOR = 112, MARKS = 125, HEIGHT = 150;
const KINDS = {
  backward: { name: "backward pass", shape: "M0 -5L5 4H-5Z" },
  clear: { name: "clear", shape: "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0 -9 0" },
  update: { name: "update", shape: "M-4 -4h8v8h-8Z" },
  read: { name: "read", shape: "M0 -5L5 0L0 5L-5 0Z" },
  skip: {
    name: "skipped", shape: "M-4 -4h8v8h-8ZM-6 6L6 -6",
    meaning: "This step found no gradient on the tensor, or left it out.",
  },
  rebind: {
    name: "rebinding", shape: "M-6 -1.5h6v-4L6 0L0 5.5v-4h-6Z",
    meaning: "From here on, the name refers to another tensor.",
  },
};
const FAULTS = {
  stale: { flag: "!", name: "stale gradient", meaning: "It holds gradient that was not meant for this step." },
  lost: { flag: "×", name: "lost gradient", meaning: "No update used this gradient." },
};

const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const data = JSON.parse(byId("data").textContent);
// What the reader asked for. It is kept in the browser's history, so that Back and Reload bring it back.
const DEFAULT_QUERY = { finding: null, search: "", page: 0, isUnfolded: false };
// `moment` is the x of the mark last chosen by a click or along a lane. Up and Down aim for it.
const state = { query: DEFAULT_QUERY, finding: null, views: [], selected: null, moment: 0 };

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

// A finding narrows the lanes down to its own, if it has any. A search always looks at them all.
function matchingLanes() {
  const own = data.lanes.filter((lane) => lane.findings.includes(state.query.finding));
  const tells = (lane) => marksOf(lane).some((mark) => mark.kind === state.finding.kind);
  if (own.length) return [...own.filter(tells), ...own.filter((lane) => !tells(lane))];
  const wanted = state.query.search.trim().toLowerCase();
  return data.lanes.filter((lane) => [lane.name, ...lane.names].some((name) => name.toLowerCase().includes(wanted)));
}

// The mark that best shows a finding, if any does.
function markFor(finding, marks) {
  const tests = [
    (mark) => mark.kind === finding.kind && mark.step >= finding.first,
    (mark) => mark.step === finding.first && mark.fault,
    (mark) => mark.step === finding.first,
  ];
  const rebinding = finding.kind === "rebind" && marks.findLast((mark) => mark.kind === "rebind" && mark.step <= finding.first);
  return rebinding || tests.map((test) => marks.find(test)).find(Boolean);
}

// The marks that folding must keep: where a lane's faults and findings begin.
function notableMarks({ lane, all }) {
  const findings = state.finding ? [state.finding] : lane.findings.map((index) => data.findings[index]);
  const steps = state.finding?.steps ?? [];
  return [
    ...findings.map((finding) => markFor(finding, all)),
    ...steps.map((step) => all.find((mark) => mark.step === step)),
    ...Object.keys(FAULTS).map((fault) => all.find((mark) => mark.fault === fault)),
  ].filter(Boolean);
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
    const before = mark.followsStretch ? undefined : marks[index - 1], next = marks[index + 1];
    const left = mark.x - COLUMN / 2, y = heights.get(mark.depth);
    const right = next && !next.followsStretch ? next.x - COLUMN / 2 : left + COLUMN;
    if (before?.step !== mark.step) {
      areas.append(svg("path", { class: "tick", d: `M${left} 2V${HEIGHT}` }));
      // The tail of a step that follows a stretch has no label, as that would stand over the next step's marks.
      const isTail = mark.followsStretch && marks.slice(index, index + 3).some((each) => each.step !== mark.step);
      if (!isTail) write("step", left + 3, 12, `step ${number(mark.step)}`);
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
    stairs += `${before ? `V${y}` : `M${left} ${mark.followsStretch ? y : FLOOR}V${y}`}H${right}`;
  });
  picture.append(svg("g", { "aria-hidden": true }, bands, areas, svg("path", { class: "stairs", d: stairs }), labels));
}

function drawStretch({ left, right, from, to }) {
  const words = ["left out", to === from ? "in" : "between", `step ${number(from)}`];
  if (to !== from) words.push(`and ${number(to)}`);
  const stretch = svg("g", {}, svg("rect", { class: "gap", x: left, width: right - left, height: HEIGHT }));
  const copies = Math.ceil((right - left) / 500); // so that a wide stretch has a label wherever it is scrolled to
  for (let copy = 0; copy < copies; copy++) {
    const x = left + ((copy + 0.5) * (right - left)) / copies;
    stretch.append(...words.map((text, row) => svg("text", { class: "gap-label", x, y: 56 + 13 * row }, text)));
  }
  return stretch;
}

function drawCrash(width) {
  const x = width - STRETCH + 6;
  return svg("g", { class: "crash" }, svg("path", { d: `M${x} 0V${HEIGHT}` }), svg("text", { x: x + 5, y: 70 }, "crashed"));
}

function describe(mark) {
  const passes = `${number(mark.depth)} backward ${mark.depth === 1 ? "pass" : "passes"}`;
  const sentences = [
    `Step ${number(mark.step)}, ${KINDS[mark.kind].name}.`,
    KINDS[mark.kind].meaning ?? `After it, .grad holds ${passes}.`,
    FAULTS[mark.fault]?.meaning,
    mark.kind === "rebind" && data.crashed && "The run crashed afterwards.",
  ];
  return sentences.filter(Boolean).join(" ");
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
  mark.node.addEventListener("click", () => moveTo(view, index));
  return mark.node;
}

function drawLane(view, width) {
  const { lane, marks } = view;
  const counts = lane.counts.map((count) => html("small", {}, count));
  const label = html("div", { class: "label" }, html("code", {}, lane.name), ...counts);
  for (const [fault, { flag, name }] of Object.entries(FAULTS)) {
    if (view.all.some((mark) => mark.fault === fault)) label.append(html("b", { class: fault }, `${flag} ${name}`));
  }
  const rules = lane.findings.map((index) => data.findings[index]).map(({ severity, rule }) => [`${severity}[${rule}]`, severity]);
  for (const [text, severity] of new Map(rules)) label.append(html("b", { class: severity }, text));
  const picture = svg("svg", { width: Math.max(width, 200), height: HEIGHT, role: "presentation" });
  spreadFaults(view.all);
  picture.append(...view.stretches.map(drawStretch));
  drawHistory(picture, marks);
  if (!view.all.length) picture.append(svg("text", { class: "empty", x: COLUMN / 2, y: 70 }, "No events were recorded."));
  else if (data.crashed) picture.append(drawCrash(width));
  marks.forEach((mark, index) => picture.append(drawMark(view, mark, index)));
  const attributes = { class: "lane", tabindex: 0, role: "listbox", "aria-orientation": "horizontal" };
  view.node = html("div", { ...attributes, "aria-label": lane.name }, picture);
  view.node.prepend(label);
  view.label = label;
  view.node.addEventListener("keydown", (event) => onKey(view, event));
  return view.node;
}

// The width that is left for marks beside the lanes' labels, which page.css sets to min(15rem, 35vw).
function room() {
  return byId("viewer").clientWidth - Math.min(240, 0.35 * innerWidth);
}

function scrollToMark(mark) {
  const box = byId("lanes");
  if (mark.x < box.scrollLeft + COLUMN || mark.x > box.scrollLeft + room() - 2 * COLUMN) box.scrollLeft = mark.x - room() / 2;
}

function draw(query) {
  Object.assign(state, { query, finding: data.findings[query.finding] ?? null, selected: null, moment: 0 });
  const lanes = matchingLanes();
  if (query.page > 0 && query.page * LANES_PER_PAGE >= lanes.length) return draw({ ...query, page: 0 }); // a rewritten file
  const first = query.page * LANES_PER_PAGE;
  const shown = lanes.slice(first, first + LANES_PER_PAGE);
  state.views = shown.map((lane, row) => ({ lane, row, all: marksOf(lane), index: -1 }));
  const columns = columnsOf(state.views), notable = state.views.flatMap(notableMarks);
  const fitting = Math.max(40, Math.floor((room() - STRETCH) / COLUMN));
  const isLong = columns.length > fitting;
  if (isLong && !query.isUnfolded) fold(columns, new Set(notable), fitting - 10);
  const width = place(state.views, columns);
  byId("lanes").replaceChildren(...state.views.map((view) => drawLane(view, width)));
  byId("lanes").scrollTo(0, 0);
  if (notable.length) scrollToMark(notable[0]);
  byId("detail").replaceChildren();
  drawControls(first, shown.length, lanes.length, isLong);
}

function drawControls(first, shown, total, isLong) {
  const { query, finding } = state;
  for (const button of document.querySelectorAll("[data-finding]")) {
    button.setAttribute("aria-pressed", Number(button.dataset.finding) === query.finding);
  }
  if (byId("filter").value !== query.search) byId("filter").value = query.search;
  byId("previous").hidden = byId("next").hidden = total <= LANES_PER_PAGE;
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + LANES_PER_PAGE >= total;
  byId("all").hidden = !finding;
  byId("fold").hidden = !isLong;
  byId("fold").textContent = query.isUnfolded ? "Fold" : "Unfold";
  const range = `Lanes ${number(first + 1)} to ${number(first + shown)} of ${number(total)}`;
  const subject = finding ? `. The shaded steps are those of ${finding.rule}.` : "";
  byId("status").textContent = shown ? range + subject : "No lanes to show.";
}

function explain(view, mark, absence) {
  const heading = html("p", {}, html("code", {}, view.lane.name), ": ", mark ? describe(mark) : absence);
  byId("detail").replaceChildren(heading);
  if (!mark) return;
  const [where, source, libraryWhere, librarySource] = data.lines[mark.line];
  const quote = (at, text) => [html("span", { class: "gw-place" }, at), ...(text ? [html("pre", {}, text)] : [])];
  byId("detail").append(...quote(where, source));
  if (libraryWhere) byId("detail").append(html("div", { class: "gw-library" }, "in ", ...quote(libraryWhere, librarySource)));
}

// Focuses a lane and shows one of its marks. Where it has none at `index`, `absence` is shown instead.
function select(view, index, absence = "This lane has no events to show.") {
  const mark = view.marks[index];
  view.node.focus({ preventScroll: true });
  view.index = index;
  state.selected?.setAttribute("aria-selected", false);
  state.selected = mark?.node;
  explain(view, mark, absence);
  const left = byId("lanes").scrollLeft;
  byId("viewer").scrollIntoView({ block: "nearest" });
  view.label.scrollIntoView({ block: "nearest" });
  byId("lanes").scrollLeft = left;
  if (!mark) return;
  mark.node.setAttribute("aria-selected", true);
  view.node.setAttribute("aria-activedescendant", mark.node.id);
  scrollToMark(mark);
}

function moveTo(view, index, absence) {
  state.moment = view.marks[index]?.x ?? state.moment;
  select(view, index, absence);
}

function onKey(view, event) {
  const last = view.marks.length - 1;
  const along = { ArrowLeft: view.index - 1, ArrowRight: view.index + 1, Home: 0, End: last }[event.key];
  const other = state.views[{ ArrowUp: view.row - 1, ArrowDown: view.row + 1 }[event.key]];
  if (event.altKey || event.ctrlKey || event.metaKey || (along === undefined && !other)) return;
  event.preventDefault();
  if (other) {
    const distances = other.marks.map((mark) => Math.abs(mark.x - state.moment));
    select(other, distances.indexOf(Math.min(...distances)));
  } else {
    moveTo(view, Math.max(0, Math.min(last, along)));
  }
}

function change(changes) {
  const query = { ...state.query, ...changes };
  history.replaceState(query, "");
  draw(query);
}

function showFinding(index) {
  const query = { ...DEFAULT_QUERY, finding: index };
  history.pushState(query, "");
  draw(query);
  const { finding, views } = state;
  const view = views.find((each) => markFor(finding, each.all)) ?? views[0];
  if (!view) return byId("viewer").scrollIntoView({ block: "nearest" });
  moveTo(view, view.marks.indexOf(markFor(finding, view.all)), `This lane has no event at step ${number(finding.first)}.`);
}

function drawLegend() {
  const entry = (symbol, text) => html("li", {}, svg("svg", { width: 18, height: 16, "aria-hidden": true }, symbol), text);
  const swatch = (fault) => svg("rect", { class: `held ${fault}`, width: 18, height: 16 });
  byId("legend").append(
    ...Object.entries(KINDS).map(([kind, { name }]) => entry(shape(kind, "", 9, 8), name)),
    entry(swatch(""), "gradient held"),
    ...Object.entries(FAULTS).map(([fault, { flag, name }]) => entry(swatch(fault), `${flag} ${name}`)),
    entry(svg("rect", { class: "gap", width: 18, height: 16 }), "events left out"),
  );
}

byId("filter").addEventListener("input", (event) => change({ search: event.target.value, finding: null, page: 0 }));
byId("previous").addEventListener("click", () => change({ page: state.query.page - 1 }));
byId("next").addEventListener("click", () => change({ page: state.query.page + 1 }));
byId("fold").addEventListener("click", () => change({ isUnfolded: !state.query.isUnfolded }));
byId("all").addEventListener("click", () => {
  change(DEFAULT_QUERY);
  byId("filter").focus();
});
for (const button of document.querySelectorAll("[data-finding]")) {
  button.addEventListener("click", () => showFinding(Number(button.dataset.finding)));
}
addEventListener("popstate", () => draw(history.state ?? DEFAULT_QUERY));
drawLegend();
draw(history.state ?? DEFAULT_QUERY);

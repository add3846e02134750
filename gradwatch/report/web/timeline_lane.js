// Draws one lane of the timeline, and the legend.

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
    mark.fill = mark.fault || (isStillStale ? "stale" : mark.isNonfinite ? "nonfinite" : "");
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
    mark.isNonfinite && "The gradient that it applies is NaN or infinite.",
    mark.kind === "rebind" && data.crashed && "The run crashed afterwards.",
  ];
  return sentences.filter(Boolean).join(" ");
}

function shape(kind, fault, x, y) {
  return svg("path", { class: `shape ${kind} ${fault}`, d: KINDS[kind].shape, transform: `translate(${x} ${y})` });
}

function drawMark(view, mark) {
  const attributes = { class: "mark", id: mark.id, role: "option", "data-depth": mark.depth };
  mark.node = svg(
    "g",
    { ...attributes, "aria-selected": false, "aria-label": describe(mark) },
    svg("rect", { x: mark.x - COLUMN / 2, y: 16, width: COLUMN, height: HEIGHT - 18, rx: 3 }),
    shape(mark.kind, mark.isNonfinite ? "nonfinite" : mark.fault, mark.x, MARKS),
  );
  if (mark.fault) mark.node.append(svg("text", { class: "flag", x: mark.x, y: HEIGHT - 6 }, FAULTS[mark.fault].flag));
  if (mark.isNonfinite) mark.node.append(svg("text", { class: "nan", x: mark.x, y: 26 }, "NaN"));
  mark.node.addEventListener("click", () => moveTo(view, mark));
  return mark.node;
}

function drawLane(view, width) {
  const { lane, marks } = view;
  const counts = lane.counts.map((count) => html("small", {}, count));
  const label = html("div", { class: "label" }, dotted(lane.name), ...counts);
  const found = query.search.trim() && lane.names.length > 1 ? lane.names.filter(isFound) : [];
  if (found.length) label.append(html("small", { class: "found" }, `${number(found.length)} of them found`));
  if (lane.nonfinite.length) label.append(html("b", { class: "is-nan" }, `NaN gradient, first at step ${number(lane.nonfinite[0][0])}`));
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
  picture.append(...marks.map((mark) => drawMark(view, mark)));
  const attributes = { id: `lane-${view.row}`, class: "lane", tabindex: 0, role: "listbox", "aria-orientation": "horizontal" };
  view.node = html("div", { ...attributes, "aria-label": lane.name }, picture);
  view.node.prepend(label);
  view.label = label;
  view.node.addEventListener("keydown", (event) => onKey(view, event));
  return view.node;
}

function drawLegend() {
  const entry = (symbol, text) => html("li", {}, svg("svg", { width: 18, height: 16, "aria-hidden": true }, symbol), text);
  const swatch = (fault) => svg("rect", { class: `held ${fault}`, width: 18, height: 16 });
  byId("legend").append(
    ...Object.entries(KINDS).map(([kind, { name }]) => entry(shape(kind, "", 9, 8), name)),
    entry(swatch(""), "gradient held"),
    ...Object.entries(FAULTS).map(([fault, { flag, name }]) => entry(swatch(fault), `${flag} ${name}`)),
    entry(swatch("nonfinite"), "NaN or infinite gradient"),
    entry(svg("rect", { class: "gap", width: 18, height: 16 }), "events left out"),
  );
}

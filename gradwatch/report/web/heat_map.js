// Draws a tree of modules, each with its figures and its samples on the axis. heat_map.py describes the rows.

const ROWS_AT_FIRST = 32;
const MOST_MATCHES = 200;
const heat = { rows: [], shown: [], open: new Set(), measures: [], format: figure };

function indexRows(rows, parent = null) {
  for (const row of rows) {
    Object.assign(row, { id: heat.rows.length, parent });
    heat.rows.push(row);
    indexRows(row.children, row);
  }
}

// The outermost modules whose name matches, and the tensors whose status does.
function matchingRows(rows = data.modules) {
  if (!query.search.trim()) return rows;
  const hasStatus = (row) => isWanted(row.status ?? "") || (row.nonfinite?.length > 0 && isWanted("NaN"));
  const matches = (row) => isWanted(row.name) || (!row.children.length && hasStatus(row));
  return rows.flatMap((row) => (matches(row) ? [row] : matchingRows(row.children)));
}

// Opens whole levels while they fit, and then the way to whatever stands out among its siblings.
function openAtFirst(tops) {
  const open = new Set();
  let count = tops.length;
  const add = (rows, most) => {
    const inner = rows.flatMap((row) => row.children);
    if (!inner.length || (count + inner.length > most && count > 1)) return [];
    for (const row of rows) open.add(row.id);
    count += inner.length;
    return inner;
  };
  for (let level = tops; level.length; ) level = add(level.filter((row) => row.status !== "frozen"), ROWS_AT_FIRST);
  const hides = (row) => row.children.some((child) => child.standsOut !== row.children[0].standsOut || hides(child));
  for (let level = tops; level.length; ) {
    level = level.flatMap((row) => (open.has(row.id) ? row.children : hides(row) ? add([row], 1.5 * ROWS_AT_FIRST) : []));
  }
  return open;
}

const valueOf = (sample) => sample[3 + query.measure];
const samplesOf = (row) => row.samples.filter(([first, last]) => isOnAxis(first, last));

function readSample(row, step) {
  const sample = nearest(samplesOf(row), ([first, last]) => Math.max(first - step, step - last, 0));
  const value = sample && valueOf(sample), shown = value === "NaN" ? "NaN or infinite" : heat.format(value) || "not measured";
  const spans = (row.nonfinite ?? []).map((span) => stepsPhrase(...span));
  byId("reading").replaceChildren(
    dotted(row.name || row.label),
    sample ? `, ${stepsPhrase(sample[0], sample[1])}: ${heat.measures[query.measure]} ${shown}` : ": no sample",
    sample?.[2] ? `, of ${sample[2]}` : "",
    spans.length ? `. NaN or infinite gradient in ${spans.join(", ")}` : "",
  );
  return sample ? clamp(step, sample[0], sample[1]) : step;
}

function toggle(row) {
  if (row.children.length) change({ open: heat.open.has(row.id) ? [...heat.open].filter((id) => id !== row.id) : [...heat.open, row.id] });
}

function onRowKey(row, event) {
  const index = heat.shown.findIndex((one) => one.row === row);
  const other = heat.shown[{ ArrowUp: index - 1, ArrowDown: index + 1 }[event.key]];
  const step = stepAfterKey(event, samplesOf(row).map(([first]) => first));
  if (hasModifier(event)) return;
  if (other) byId(`module-${other.row.id}`).focus();
  else if (event.key === "Enter" || event.key === " ") toggle(row);
  else if (step !== undefined) change({ step: readSample(row, step) });
  else return;
  event.preventDefault();
}

function drawRow({ row, depth }, shade) {
  const bars = samplesOf(row).flatMap((sample) => {
    const value = valueOf(sample), kind = value === "NaN" ? "nonfinite" : value ? "measured" : value === 0 ? "zero" : "unknown";
    return cover(`sample ${kind} ${sample[2] && "partial"}`, sample[0], sample[1], kind === "measured" ? { style: `--heat: ${shade(value)}` } : {});
  });
  const spans = (row.nonfinite ?? []).flatMap(([first, last]) => cover("nonfinite", first, last));
  const plot = html("div", { class: "plot track", role: "gridcell" }, ...spans, ...bars);
  const label = depth ? row.label : row.name || row.label;
  const name = html("div", { class: "name", role: "rowheader", style: `--depth: ${Math.min(depth, 7)}` }, dotted(label), row.isOdd ? " (odd)" : "");
  const texts = [...(row.status ? [row.status, number(row.count)] : []), ...row.figures.map((value) => heat.format(value))];
  if ("lastStep" in row) texts.push(row.lastStep === null ? "" : number(row.lastStep));
  const cells = texts.map((text) => html("span", { role: "gridcell", class: /NaN|nonfinite/.test(text) ? "is-nan" : "" }, text));
  const tone = row.standsOut ? "odd" : row.status === "frozen" ? "frozen" : "";
  const attributes = { id: `module-${row.id}`, class: `row module ${tone}`, role: "row", tabindex: -1, "aria-level": depth + 1 };
  const node = html("div", attributes, name, plot, html("div", { class: "figures" }, ...cells));
  if (row.children.length) node.setAttribute("aria-expanded", heat.open.has(row.id));
  name.addEventListener("click", () => toggle(row));
  plot.addEventListener("pointermove", (event) => drawCursor(readSample(row, stepAt(event, plot))));
  plot.addEventListener("pointerleave", () => drawCursor());
  plot.addEventListener("click", (event) => change({ step: readSample(row, stepAt(event, plot)) }));
  node.addEventListener("keydown", (event) => onRowKey(row, event));
  node.addEventListener("focus", () => {
    byId("modules").querySelector("[tabindex='0']").tabIndex = -1; // the whole tree is one stop of the Tab key
    node.tabIndex = 0;
    readSample(row, query.step ?? data.steps[1]);
  });
  return node;
}

function drawHeatMap() {
  const matches = matchingRows(), tops = query.search.trim() ? matches.slice(0, MOST_MATCHES) : matches;
  heat.open = query.open ? new Set(query.open) : openAtFirst(tops);
  const below = (rows, depth) => rows.flatMap((row) => [{ row, depth }, ...(heat.open.has(row.id) ? below(row.children, depth + 1) : [])]);
  heat.shown = below(tops, 0);
  const logs = heat.shown.flatMap(({ row }) => samplesOf(row).map(valueOf)).filter((value) => value > 0).map(Math.log10);
  // The scale spans a factor of ten at least, so that noise does not look like a trend.
  const high = greatest(logs), low = Math.min(least(logs), high - 1);
  byId("modules").replaceChildren(...heat.shown.map((one) => drawRow(one, (value) => (Math.log10(value) - low) / (high - low))));
  byId("modules").firstChild?.setAttribute("tabindex", 0);
  [byId("heat-low").textContent, byId("heat-high").textContent] = [low, high].map((log) => (logs.length ? heat.format(10 ** log) : ""));
  byId("reading").replaceChildren(tops.length ? "" : "Nothing here matches.");
  byId("more").textContent = tops.length < matches.length ? `The first ${MOST_MATCHES} of ${number(matches.length)} matches are shown.` : "";
  if (heat.measures.length > 1) byId(`measure-${query.measure}`).checked = true;
}

// Opens the way to a tensor, and focuses it.
function showInHeatMap(name) {
  const row = heat.rows.find((one) => one.name === name), open = new Set(heat.open);
  for (let above = row.parent; above; above = above.parent) open.add(above.id);
  change({ open: [...open] });
  byId(`module-${row.id}`).scrollIntoView({ block: "center" });
  byId(`module-${row.id}`).focus();
}

// `measures` name the values of a sample, and `columns` head the figures.
function startHeatMap(measures, columns, format = figure) {
  Object.assign(heat, { measures, format });
  indexRows(data.modules);
  const choices = measures.map((name, index) => {
    const radio = html("input", { type: "radio", name: "measure", id: `measure-${index}`, autocomplete: "off" });
    radio.addEventListener("change", () => change({ measure: index }));
    return html("label", {}, radio, ` ${name}`);
  });
  const key = (kind, text) => html("span", { class: "hint" }, html("i", { class: `swatch ${kind}` }), ` ${text}`);
  const ramp = [html("span", { id: "heat-low" }), " ", html("i", { class: "swatch ramp" }), " ", html("span", { id: "heat-high" })];
  const headings = html("div", { class: "figures" }, ...columns.map((text) => html("span", {}, text)));
  const grid = html("div", { id: "modules", role: "treegrid", "aria-label": `Modules against steps: ${columns.join(", ")}` });
  byId("heat-map").append(
    html("div", { class: "bar" }, ...(choices.length > 1 ? choices : []), html("span", { class: "hint" }, ...ramp),
      key("zero", "exactly zero"), key("nonfinite", "NaN or infinite")),
    html("div", { class: "row head" }, html("span", {}, "module"), html("div", { class: "plot ticks" }), headings),
    html("div", {}, grid, html("p", { id: "more", class: "hint" }), html("p", { id: "reading", "aria-live": "polite" })),
  );
  whenChanged(["search", "open", "measure", "zoom"], drawHeatMap);
}

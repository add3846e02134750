// Draws what trained: the heat map, and the module tree with its search. It uses the helpers of timeline.js.

const MOST_MATCHES = 200;
const figure = (value) => (value ? value.toExponential(1) : "0");

function drawHeatMap() {
  const { steps, rows } = data.heat;
  const chosen = document.querySelector("[name=measure]:checked");
  const logs = rows.flatMap((row) => row[chosen.value]).filter(Boolean).map(Math.log10);
  // The scale spans a factor of ten at least, so that noise does not look like a trend.
  const high = Math.max(...logs), low = Math.min(...logs, high - 1);
  const cell = (name, value, step) => {
    const node = html("td", { title: `${name}, step ${number(step)}: ${value === null ? "not measured" : figure(value)}` });
    if (value) node.style.setProperty("--heat", (Math.log10(value) - low) / (high - low));
    node.className = value ? "measured" : value === 0 ? "zero" : "";
    return node;
  };
  const every = Math.ceil(steps.length / 8);
  const head = steps.flatMap((step, index) =>
    index % every ? [] : [html("th", { scope: "col", colspan: Math.min(every, steps.length - index) }, number(step))]);
  const line = ([name], values) =>
    html("tr", {}, html("th", { scope: "row" }, html("code", {}, name)), ...values.map((value, index) => cell(name, value, steps[index])));
  byId("heat").replaceChildren(html("tr", {}, html("th", {}, "step"), ...head), ...rows.map((row) => line(row, row[chosen.value])));
  byId("heat-low").textContent = logs.length ? figure(10 ** low) : "";
  byId("heat-high").textContent = logs.length ? figure(10 ** high) : "";
  byId("heat-detail").textContent = "";
}

// Without a search the tree is folded. A search lists each tensor whose name or status matches.
function drawTree() {
  const wanted = byId("search").value.trim().toLowerCase();
  const matches = data.parameters.filter(([, name, , status]) => `${name} ${status}`.toLowerCase().includes(wanted));
  const line = ([depth, label, standsOut, ...cells]) => {
    const name = html("th", { scope: "row" }, html("code", {}, label));
    name.style.paddingLeft = `${1.2 * depth}em`;
    return html("tr", { class: standsOut ? "odd" : cells[0] }, name, ...cells.map((text) => html("td", {}, text)));
  };
  byId("tree").tBodies[0].replaceChildren(...(wanted ? matches.slice(0, MOST_MATCHES) : data.tree).map(line));
  const shown = matches.length > MOST_MATCHES ? `; the first ${MOST_MATCHES} are shown` : "";
  byId("matches").textContent = wanted ? `${number(matches.length)} of ${number(data.parameters.length)} tensors match${shown}` : "";
}

if (data.parameters.length) {
  byId("trained").hidden = false;
  byId("heat-map").hidden = !data.heat.rows.length;
  byId("heat-map").addEventListener("change", drawHeatMap);
  byId("heat").addEventListener("pointerover", (event) => (byId("heat-detail").textContent = event.target.title));
  byId("search").addEventListener("input", drawTree);
  drawHeatMap();
  drawTree();
}

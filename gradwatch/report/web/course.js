// Draws the course of the run: where each finding begins, and the curves.

const MOST_ONSETS = 8;
const models = [...new Set(data.charts.flatMap(({ series }) => series.map(({ model }) => model)))];
let charts = [];

// A line of the program, with the library's line below it if there is one.
function quote(line) {
  const [where, source, libraryWhere, librarySource] = data.lines[line];
  const quoted = (at, text) => [html("span", { class: "gw-place" }, at), ...(text ? [html("pre", {}, text)] : [])];
  const library = libraryWhere ? [html("div", { class: "gw-library" }, "in ", ...quoted(libraryWhere, librarySource))] : [];
  return [...quoted(where, source), ...library];
}

const onsetLine = ({ severity, first }, index) => cover(`onset ${severity} ${index === query.finding ? "chosen" : ""}`, first, first);

function drawOnset(finding, index) {
  const { severity, rule, earliest, first, onset } = finding;
  const button = html("button", { id: `onset-${index}`, type: "button", class: `link ${severity}` }, `${severity}[${rule}]`);
  button.addEventListener("click", () => {
    go(button, {});
    byId(`finding-${index}`).scrollIntoView({ block: "center" });
    byId(`finding-${index}`).focus();
  });
  const doubt = earliest < first ? cover(`doubt ${severity}`, earliest, first) : [];
  const plot = html("div", { class: "plot track" }, ...doubt, ...cover(`pin ${severity}`, first, first));
  return html("div", { class: "row" }, html("div", {}, button), plot, html("small", {}, onset));
}

function drawIncidents() {
  const pins = data.incidents.flatMap(({ title, first, last }) => cover("pin incident", first, last, { title }));
  const count = html("small", {}, plural(data.incidents.length, "incident"));
  return pins.length ? [html("div", { class: "row" }, html("div", {}, "incidents"), html("div", { class: "plot track" }, ...pins), count)] : [];
}

const marksOnCharts = () => [...data.findings.flatMap(onsetLine), ...data.incidents.flatMap(({ first }) => cover("onset incident", first, first))];

function drawCourse() {
  const finding = data.findings[query.finding];
  const rows = data.findings.flatMap((one, index) => (index < MOST_ONSETS || one === finding ? [drawOnset(one, index)] : []));
  const more = data.findings.length - rows.length;
  byId("onsets").replaceChildren(...rows, ...drawIncidents(), ...(more ? [html("p", { class: "hint" }, `and ${plural(more, "more finding")}`)] : []));
  const chosenModel = models.includes(query.model) ? query.model : ""; // the file may be a new one
  charts = data.charts.map((chart) => drawChart({ ...chart, models, chosenModel }, marksOnCharts()));
  byId("charts").replaceChildren(...charts.map(({ row }) => row));
  byId("model").value = chosenModel;
  if (!finding || finding.view === "timeline" || finding.view === "modules") return;
  const words = finding.message.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));
  const story = html("div", { id: "story", class: `gw-finding gw-${finding.severity}` }, html("p", {}, ...words), ...quote(finding.line));
  placeInCourse(query.finding).closest(".row").after(story);
}

const placeInCourse = (index) => byId(`chart-${data.findings[index].view}`) ?? byId(`onset-${index}`);

function showInCourse(index) {
  placeInCourse(index).scrollIntoView({ block: "center" });
  byId("story").scrollIntoView({ block: "nearest" });
  placeInCourse(index).focus({ preventScroll: true });
}

function startCourse() {
  const hasBands = data.charts.some(({ series }) => series.some(({ buckets }) => buckets.some(([, , size]) => size > 1)));
  const hints = [
    data.charts.length ? "Every step is in these curves. Point at one, or focus it and use the arrow keys." : "This report holds no curves.",
    hasBands && "Where a point stands for several steps or ranks, the line is their mean and the band their lowest and highest.",
    models.length > 1 && "Each model counts its own steps.",
    data.omitted && "The report had no room for the curves of some models.",
  ];
  byId("course-hint").textContent = hints.filter(Boolean).join(" ");
  byId("course").hidden = !data.charts.length && !data.findings.length;
  byId("models").hidden = models.length < 2;
  byId("model").append(html("option", { value: "" }, "all models"), ...models.map((model) => html("option", { value: model }, model)));
  byId("model").addEventListener("change", ({ target }) => change({ model: target.value }));
  whenChanged(["finding", "zoom", "model"], drawCourse);
  whenCursorMoves((step) => charts.forEach(({ read }) => read(step)));
}

// Chooses the timeline's lanes and marks. Only one page of lanes is in the document at a time.

const LANES_PER_PAGE = 10;
// `finding` is the chosen one, if its place is here. `moment` is the x of the mark last chosen by a click or along a
// lane. Up and Down aim for it. `found` has the tensors that the search finds by their status.
const state = { finding: null, views: [], selected: null, moment: 0, found: new Set() };

function marksOf(lane, row) {
  return lane.marks.map(([order, step, kind, line, depth, fault, gap, isNonfinite], index) => (
    { id: `mark-${row}-${index}`, order, step, kind, line, depth, fault, gap, isNonfinite }));
}

const isFound = (name) => isWanted(name) || state.found.has(name);

// A search finds a lane by any of its tensors, by the rule or the tensors of any of its findings, and by "NaN".
function isLaneFound(lane) {
  const findings = [...lane.findings, ...Object.keys(lane.own)].map((index) => data.findings[index]);
  const hasFinding = findings.some(({ rule, label }) => isWanted(rule) || label === query.search.trim());
  return isWanted(lane.name) || lane.names.some(isFound) || hasFinding || (lane.nonfinite.length > 0 && isWanted("NaN"));
}

// A finding narrows the lanes down to its own, those with its mark first.
function matchingLanes() {
  if (!state.finding) return data.lanes.filter(isLaneFound);
  const marked = data.lanes.filter((lane) => query.finding in lane.own);
  return [...new Set([...marked, ...data.lanes.filter((lane) => lane.findings.includes(query.finding))])];
}

// The marks that folding must keep: where a lane's faults and findings begin.
function notableMarks({ lane, all }) {
  return [
    ...(state.finding ? [query.finding] : lane.findings).map((index) => all[lane.own[index]]),
    ...(state.finding?.steps ?? []).map((step) => all.find((mark) => mark.step === step)),
    ...Object.keys(FAULTS).map((fault) => all.find((mark) => mark.fault === fault)),
    all.find((mark) => mark.isNonfinite),
  ].filter(Boolean);
}

// The width that is left for marks beside the lanes' labels, which timeline.css sets to min(15rem, 35vw).
function room() {
  return byId("viewer").clientWidth - Math.min(240, 0.35 * innerWidth);
}

function scrollToMark(mark) {
  const box = byId("lanes");
  if (mark.x < box.scrollLeft + COLUMN || mark.x > box.scrollLeft + room() - 2 * COLUMN) box.scrollLeft = mark.x - room() / 2;
}

function drawTimeline() {
  const finding = data.findings[query.finding], found = query.search.trim() ? matchingRows().map(({ name }) => name) : [];
  Object.assign(state, { finding: finding?.view === "timeline" ? finding : null, selected: null, moment: 0, found: new Set(found) });
  const lanes = matchingLanes();
  const first = query.page * LANES_PER_PAGE < lanes.length ? query.page * LANES_PER_PAGE : 0; // the file may be a new one
  const shown = lanes.slice(first, first + LANES_PER_PAGE);
  state.views = shown.map((lane, row) => ({ lane, row, all: marksOf(lane, row), chosen: null }));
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

// Where the marks on show lie on the page's axis, if they are not the whole run.
function drawOverview() {
  const spans = state.views.flatMap(({ marks }) => {
    const runs = [];
    for (const mark of marks) mark.followsStretch || !runs.length ? runs.push([mark.step, mark.step]) : (runs.at(-1)[1] = mark.step);
    return runs;
  });
  const faults = new Map(state.views.flatMap(({ marks }) => marks).flatMap(({ step, fault, isNonfinite }) =>
    (fault || isNonfinite ? [[step, isNonfinite ? "nonfinite" : fault]] : [])));
  byId("drawn").replaceChildren(
    ...spans.flatMap(([first, last]) => cover("drawn", first, last)),
    ...[...faults].flatMap(([step, fault]) => cover(fault, step, step)),
  );
  byId("overview").hidden = !state.views.some(({ stretches }) => stretches.length);
}

function drawControls(first, shown, total, isLong) {
  const { finding } = state;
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

function explain(view, mark) {
  view.chosen = mark;
  state.selected?.setAttribute("aria-selected", false);
  state.selected = mark?.node;
  const heading = html("p", {}, dotted(view.lane.name), ": ", mark ? describe(mark) : "This lane has no events to show.");
  byId("detail").replaceChildren(heading, ...(mark ? quote(mark.line) : []));
  if (!mark) return;
  mark.node.setAttribute("aria-selected", true);
  view.node.setAttribute("aria-activedescendant", mark.id);
  scrollToMark(mark);
}

function explainChosenMark() {
  if (state.selected?.id === query.mark) return;
  for (const view of state.views) {
    const mark = view.marks.find(({ id }) => id === query.mark);
    if (mark) explain(view, mark);
  }
}

// Focuses a lane and shows one of its marks, if it has any.
function select(view, mark) {
  view.node.focus({ preventScroll: true });
  explain(view, mark);
  const left = byId("lanes").scrollLeft;
  byId("viewer").scrollIntoView({ block: "nearest" });
  view.label.scrollIntoView({ block: "nearest" });
  byId("lanes").scrollLeft = left;
  change({ mark: mark?.id ?? null, step: mark?.step ?? query.step });
}

function moveTo(view, mark) {
  state.moment = mark?.x ?? state.moment;
  select(view, mark);
}

function onKey(view, event) {
  const index = view.marks.indexOf(view.chosen), last = view.marks.length - 1;
  const along = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: last }[event.key];
  const other = state.views[{ ArrowUp: view.row - 1, ArrowDown: view.row + 1 }[event.key]];
  if (hasModifier(event) || (along === undefined && !other)) return;
  event.preventDefault();
  if (other) select(other, nearest(other.marks, ({ x }) => Math.abs(x - state.moment)));
  else moveTo(view, view.marks[clamp(along, 0, last)]);
}

function showInTimeline(index) {
  const [view] = state.views;
  moveTo(view, view.all[view.lane.own[index]]);
}

function startTimeline() {
  byId("previous").addEventListener("click", () => change({ page: query.page - 1, mark: null }));
  byId("next").addEventListener("click", () => change({ page: query.page + 1, mark: null }));
  byId("fold").addEventListener("click", () => change({ isUnfolded: !query.isUnfolded }));
  byId("all").addEventListener("click", () => {
    change({ finding: null, page: 0, isUnfolded: false, mark: null });
    byId("lane-0").focus({ preventScroll: true });
  });
  byId("drawn").addEventListener("click", (event) => {
    const step = stepAt(event, byId("drawn")), marks = state.views.flatMap((view) => view.marks.map((mark) => [view, mark]));
    moveTo(...nearest(marks, ([, mark]) => Math.abs(mark.step - step)));
  });
  drawLegend();
  const keys = ["search", "finding", "page", "isUnfolded"];
  whenChanged(keys, drawTimeline);
  whenChanged([...keys, "zoom"], drawOverview);
  whenChanged([...keys, "mark"], explainChosenMark);
}

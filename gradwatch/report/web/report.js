// Starts a report's page, and leads from each finding to its place.

function showFinding(index) {
  const { view, first, tensor } = data.findings[index];
  go(byId(`finding-${index}`), { ...DEFAULT_QUERY, finding: index, step: first });
  if (view === "timeline") showInTimeline(index);
  else if (view === "modules") showInHeatMap(tensor);
  else showInCourse(index);
  save();
}

function countMatches() {
  const tensors = (rows) => rows.reduce((sum, row) => sum + row.count, 0);
  const counts = [
    data.modules.length && `${number(tensors(matchingRows()))} of ${plural(tensors(data.modules), "tensor")}`,
    plural(matchingLanes().length, "lane"),
  ];
  byId("matches").textContent = query.search.trim() ? counts.filter(Boolean).join(", ") : "";
}

data.findings.forEach((_, index) => {
  const button = byId(`finding-${index}`);
  button.addEventListener("click", () => showFinding(index));
  whenChanged(["finding"], () => button.setAttribute("aria-pressed", index === query.finding));
});
data.incidents.forEach(({ first }, index) => {
  const button = byId(`incident-${index}`);
  button.addEventListener("click", () => {
    go(button, { ...DEFAULT_QUERY, step: first });
    (byId("chart-loss") ?? byId("course")).focus();
  });
});
byId("samples").hidden = !byId("samples").querySelector("p");
byId("incidents").hidden = !data.incidents.length;
byId("trained").hidden = !data.modules.length;
byId("estimated").hidden = !data.areSamplesEstimated;
startCourse();
startHeatMap(["gradient norm", "update size, ‖Δw‖/‖w‖"], ["status", "tensors", "last norm", "last update", "at step"]);
startTimeline();
startAxis();
whenChanged(["search"], countMatches);
start();

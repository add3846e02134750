// Starts a comparison's page.

let charts = [];

function drawComparison() {
  const marked = (className) => (data.first ? cover(`${className} error`, data.first, data.first) : []);
  const onset = [html("b", { class: "error" }, "first difference"), html("div", { class: "plot track" }, ...marked("pin"))];
  byId("onsets").replaceChildren(...(data.first ? [html("div", { class: "row" }, ...onset, html("small", {}, `step ${number(data.first)}`))] : []));
  charts = data.charts.map((chart) => {
    // Dashes let one curve show through another that is equal to it.
    const series = chart.series.map((one, index) => ({ ...one, dash: [0, 1, 0, 2][index] }));
    return drawChart({ ...chart, series }, marked("onset"), chart.id === "loss" ? (value, digits = 6) => figure(value, digits) : percent);
  });
  byId("charts").replaceChildren(...charts.map(({ row }) => row));
}

byId("course").hidden = !data.charts.length;
byId("searched").hidden = !data.modules.length;
whenChanged(["zoom"], drawComparison);
whenCursorMoves((step) => charts.forEach(({ read }) => read(step)));
startHeatMap(["difference"], [data.first ? `at step ${number(data.first)}` : "", "largest"], percent);
startAxis();
whenChanged(["search"], () => (byId("matches").textContent = query.search.trim() ? plural(matchingRows().length, "module") : ""));
start();

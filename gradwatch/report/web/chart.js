// Draws a chart of several series on the axis: a line through the means, and a band from the lowest to the highest value.

const COLOURS = 6;
const DASHES = ["none", "7 4", "2 3"];
const LOG_RATIO = 30; // values that lie further apart get a logarithmic scale
const FEW_SERIES = 4;

const bucketOf = ([first, last, size, low, mean, high, nonfinite]) => ({ first, last, size, low, mean, high, nonfinite });

// Gives the height of a value, from 100 at the bottom to 0. A logarithmic scale has a row of its own for zero.
function scaleOf(buckets, wanted) {
  const values = buckets.flatMap(({ low, mean, high }) => (mean === null ? [] : [low, mean, high]));
  const low = least(values), high = greatest(values), smallest = least(values.filter((value) => value > 0));
  if (low >= high) return { height: () => 50, ticks: [low].filter(Number.isFinite) };
  if (low >= 0 && smallest < high && (wanted ? wanted === "log" : high > LOG_RATIO * smallest)) {
    const floor = low ? 100 : 84, span = Math.log(high) - Math.log(smallest);
    const height = (value) => (value ? floor * (1 - (Math.log(value) - Math.log(smallest)) / span) : 100);
    return { height, ticks: [high, Math.sqrt(high) * Math.sqrt(smallest), smallest, ...(low ? [] : [0])], isLog: true };
  }
  return { height: (value) => 100 * ((high / 2 - value / 2) / (high / 2 - low / 2)), ticks: [high, high / 2 + low / 2, low] };
}

// A bucket without a finite value breaks the line.
function drawSeries({ buckets, style }, { height }) {
  const runs = [[]];
  for (const bucket of buckets) bucket.mean === null ? runs.push([]) : runs.at(-1).push(bucket);
  const through = (run, key) => run.map((one) => `${placeOf((one.first + one.last) / 2)} ${height(one[key])}`).join("L");
  const filled = runs.filter((run) => run.length);
  const band = filled.map((run) => `M${through(run, "high")}L${through([...run].reverse(), "low")}Z`).join("");
  const line = filled.map((run) => `M${through(run, "mean")}h0`).join("");
  const dots = filled.flatMap((run) => (run.length === 1 || buckets.length <= 20 ? run : [])).map((one) => `M${through([one], "mean")}h0`);
  const hasBand = buckets.some(({ low, high }) => low !== high);
  const paths = Object.entries({ range: hasBand ? band : "", line, dots: dots.join("") }).filter(([, d]) => d);
  return svg("g", { class: "series", style }, ...paths.map(([name, d]) => svg("path", { class: name, d })));
}

function nonfiniteSpans(series) {
  const spans = [];
  for (const { first, last } of series.flatMap(({ buckets }) => buckets.filter((one) => one.nonfinite)).sort((a, b) => a.first - b.first)) {
    if (spans.length && first <= spans.at(-1)[1] + 1) spans.at(-1)[1] = Math.max(last, spans.at(-1)[1]);
    else spans.push([first, last]);
  }
  return spans;
}

// Several buckets hold one step where passes were accumulated.
function valueAt({ everyBucket }, step, format) {
  const held = everyBucket.filter(({ first, last }) => first <= step && step <= last), finite = held.filter(({ mean }) => mean !== null);
  if (!held.length) return "none";
  const total = (key) => held.reduce((sum, one) => sum + one[key], 0), size = total("size"), nonfinite = total("nonfinite");
  const low = least(finite.map((one) => one.low)), high = greatest(finite.map((one) => one.high));
  const mean = finite.reduce((sum, one) => sum + one.mean * ((one.size - one.nonfinite) / (size - nonfinite)), 0);
  const [first, last] = [held[0].first, held.at(-1).last];
  const parts = [
    finite.length && (low === high ? format(low) : `mean ${format(mean)}, from ${format(low)} to ${format(high)}`),
    nonfinite && `NaN or infinite${finite.length ? ` ${plural(nonfinite, "time")}` : ""}`,
  ];
  return parts.filter(Boolean).join(", ") + (first < last ? ` in ${stepsPhrase(first, last)}` : "");
}

function peakOf({ buckets }, format) {
  const peak = greatest(buckets.map(({ high }) => high ?? -Infinity)), firstNaN = buckets.find(({ nonfinite }) => nonfinite);
  if (firstNaN) return `NaN or infinite, first in ${stepsPhrase(firstNaN.first, firstNaN.last)}`;
  return peak > -Infinity ? `up to ${format(peak)}` : "none";
}

function drawKey(series) {
  const entries = series.map((one) => {
    const swatch = svg("svg", { class: "series", style: one.style, width: 22, height: 10 }, svg("path", { class: "line", d: "M1 5H21" }));
    const hasRemark = one.remark && (series.length <= FEW_SERIES || one.buckets.some((bucket) => bucket.nonfinite));
    one.reading = html("b", {});
    const remark = hasRemark ? [html("small", {}, one.remark)] : [];
    return html("li", {}, swatch, html("span", {}, ...(one.label ? [dotted(one.label), " "] : []), one.reading, ...remark));
  });
  return html("ul", { class: "key" }, ...entries);
}

// `onsets` are elements to lay over the plot. Returns the row, and a function that shows a step's values in it.
function drawChart(chart, onsets, format = figure) {
  const models = [...new Set((chart.models ?? []).concat(chart.series.map(({ model }) => model)))];
  const series = chart.series.map((one, index) => {
    const colour = models.indexOf(one.model), twins = chart.series.slice(0, index).filter(({ model }) => model === one.model);
    const dash = DASHES[(one.dash ?? Math.floor(colour / COLOURS) + twins.length) % DASHES.length];
    const everyBucket = one.buckets.map(bucketOf), buckets = everyBucket.filter(({ first, last }) => isOnAxis(first, last));
    return { ...one, everyBucket, buckets, style: `--tone: var(--series-${colour % COLOURS}); --dash: ${dash}` };
  }).filter(({ model }) => !chart.chosenModel || model === chart.chosenModel);
  const buckets = series.flatMap((one) => one.buckets), scale = scaleOf(buckets, chart.scale);
  const digits = [3, 5, 7].find((count) => new Set(scale.ticks.map((tick) => format(tick, count))).size === scale.ticks.length);
  const [min, max] = shownSteps();
  const plot = html(
    "div",
    { id: `chart-${chart.id}`, class: "plot", tabindex: 0, role: "slider", "aria-label": chart.title, "aria-valuemin": min, "aria-valuemax": max },
    ...scale.ticks.map((tick) => html("span", { class: "level", style: `top: ${scale.height(tick)}%` }, html("span", {}, format(tick, digits)))),
    ...nonfiniteSpans(series).flatMap(([first, last]) => cover("nonfinite", first, last)),
    ...onsets,
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, ...series.map((one) => drawSeries(one, scale))),
  );
  plot.querySelector(".nonfinite")?.append(html("b", {}, "NaN"));
  const steps = [...new Set(buckets.map(({ first }) => Math.max(first, min)))].sort((a, b) => a - b);
  plot.addEventListener("pointermove", (event) => drawCursor(stepAt(event, plot)));
  plot.addEventListener("pointerleave", () => drawCursor());
  plot.addEventListener("click", (event) => change({ step: stepAt(event, plot) }));
  plot.addEventListener("keydown", (event) => {
    const step = event.key === "Escape" ? null : stepAfterKey(event, steps);
    if (step === undefined) return;
    event.preventDefault();
    change({ step });
  });
  const note = [chart.note, scale.isLog && "logarithmic"].filter(Boolean).join(", ");
  const when = html("small", {}), title = html("div", { class: "title" }, html("b", {}, chart.title), " ", html("small", {}, note));
  const row = html("div", { class: "row chart" }, title, plot, html("div", { class: "readings" }, when, drawKey(series)));
  const read = (step) => {
    when.textContent = (series.length > FEW_SERIES ? `${series.length} curves ` : "") + (step === null ? "over the run" : `at step ${number(step)}`);
    for (const one of series) one.reading.textContent = step !== null ? valueAt(one, step, format) : one.span || peakOf(one, format);
    const values = series.map(({ label, reading }) => `${label} ${reading.textContent}`.trim());
    build(plot, { "aria-valuenow": step ?? min, "aria-valuetext": `${when.textContent}: ${values.join("; ")}` }, []);
  };
  return { row, read };
}

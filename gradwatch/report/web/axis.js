// The one axis of steps that every `.plot` of a page shares, with its zoom and its cursor. Places are percentages.

const cursorListeners = [];

function shownSteps() {
  const [first, last] = data.steps, [from, to] = query.zoom ?? data.steps;
  return [clamp(from, first, last), clamp(Math.max(from, to), first, last)];
}

// Each step has the same width, and this is its middle.
function placeOf(step) {
  const [from, to] = shownSteps();
  return (100 * (step - from + 0.5)) / (to - from + 1);
}

function isOnAxis(first, last) {
  const [from, to] = shownSteps();
  return last >= from && first <= to;
}

function stepAt(event, plot) {
  const [from, to] = shownSteps(), box = plot.getBoundingClientRect();
  return clamp(from + Math.floor(((event.clientX - box.left) / box.width) * (to - from + 1)), from, to);
}

// The elements, none or one, that cover these steps. axis.css gives them a least width, so that one step in a million shows.
function cover(className, first, last, attributes = {}) {
  if (!isOnAxis(first, last)) return [];
  const left = Math.max(0, placeOf(first - 0.5)), right = Math.min(100, placeOf(last + 0.5));
  const node = html("i", { class: `cover ${className}`, "data-step": first, ...attributes });
  Object.assign(node.style, { left: `${(left + right) / 2}%`, width: `${right - left}%` });
  return [node];
}

function drawTicks() {
  const [from, to] = shownSteps(), rough = Math.max(1, (to - from) / (to < 1e5 ? 6 : 3));
  const power = 10 ** Math.floor(Math.log10(rough)), gap = [1, 2, 5, 10].find((times) => times * power >= rough) * power;
  const steps = [from];
  for (let step = Math.ceil((from + Math.round(0.7 * gap)) / gap) * gap; step <= to && steps.length < 9; step += gap) steps.push(step);
  const tick = (step) => html("span", { class: step > 9999 && placeOf(step) > 90 ? "last" : "", style: `--at: ${placeOf(step)}%` }, number(step));
  for (const plot of document.querySelectorAll(".ticks")) {
    plot.replaceChildren(...steps.map(tick));
  }
  [byId("from").value, byId("to").value] = [from, to];
}

function whenCursorMoves(listener) {
  cursorListeners.push(listener);
}

function drawCursor(step = query.step) {
  const isShown = step !== null && isOnAxis(step, step);
  document.body.classList.toggle("has-cursor", isShown);
  if (isShown) document.body.style.setProperty("--cursor", `${placeOf(step)}%`);
  for (const listener of cursorListeners) listener(step);
}

// The step that a key leads to among `steps`, which ascend; undefined for any other key.
function stepAfterKey(event, steps) {
  const now = query.step ?? -Infinity, jump = Math.ceil(steps.length / 10);
  const later = steps.filter((step) => step > now), earlier = steps.filter((step) => step < now);
  const moves = {
    ArrowRight: later[0] ?? steps.at(-1), ArrowLeft: earlier.at(-1) ?? steps[0], Home: steps[0], End: steps.at(-1),
    PageDown: later[jump - 1] ?? steps.at(-1), PageUp: earlier.at(-jump) ?? steps[0],
  };
  return hasModifier(event) ? undefined : moves[event.key];
}

// Call it after the plots have registered to be drawn, as the cursor goes on top of them.
function startAxis() {
  const [min, max] = data.steps;
  const field = (id, label) => html("input", { id, type: "number", min, max, "aria-label": label, autocomplete: "off" });
  byId("zoom").append("Steps ", field("from", "First step shown"), " to ", field("to", "Last step shown"));
  byId("zoom").addEventListener("change", () => {
    change({ zoom: [Math.round(byId("from").value) || min, Math.round(byId("to").value) || max] });
  });
  whenChanged(["zoom"], drawTicks);
  whenChanged(["step", "zoom", "model", "finding"], () => drawCursor());
}

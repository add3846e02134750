// Places the marks of several lanes in shared columns, and folds a long run so that what matters fits the screen.

const COLUMN = 22;
const STRETCH = 3 * COLUMN; // the least room for a stretch of events that are left out

// One call of step() or zero_grad() makes a mark in each lane, and these go in one column. A step's skips join its updates.
function columnsOf(views) {
  const marks = views.flatMap((view) => view.all.map((mark) => ({ mark, view })));
  const columns = [];
  for (const { mark, view } of marks.sort((a, b) => a.mark.order - b.mark.order)) {
    const event = `${mark.step} ${mark.kind === "skip" ? "update" : mark.kind} ${mark.line}`, last = columns.at(-1);
    if (last?.event !== event || last.marks.has(view)) columns.push({ event, marks: new Map(), isShown: true });
    columns.at(-1).marks.set(view, mark);
  }
  return columns;
}

// Shows about `budget` columns: those nearest to a notable mark, and fewer at the start and the end of the run.
function fold(columns, notable, budget) {
  const centres = columns.flatMap(({ marks }, index) => ([...marks.values()].some((mark) => notable.has(mark)) ? index : []));
  const distances = columns.map((_, index) =>
    Math.min(4 * index, 4 * (columns.length - 1 - index), ...centres.map((centre) => Math.abs(centre - index))),
  );
  const farthest = [...distances].sort((a, b) => a - b)[budget];
  let hidden = [];
  columns.forEach((column, index) => {
    if (distances[index] > farthest) return hidden.push(column);
    if (hidden.length * COLUMN > STRETCH) for (const each of hidden) each.isShown = false; // or it saves no room
    hidden = [];
  });
}

// Gives each mark its `x`. Sets each view's `marks`, those on show, and its `stretches`. Returns the width.
function place(views, columns) {
  const ends = new Map(views.map((view) => [view, COLUMN / 2]));
  let left = COLUMN / 2;
  columns.forEach(({ marks, isShown }, index) => {
    if (!isShown && columns[index - 1].isShown) left += STRETCH;
    for (const [view, mark] of marks) if (isShown && mark.gap) left = Math.max(left, ends.get(view) + STRETCH);
    for (const [view, mark] of marks) {
      Object.assign(mark, { isShown, x: isShown ? left + COLUMN / 2 : left - STRETCH / 2 });
      if (isShown) ends.set(view, left + COLUMN);
    }
    if (isShown) left += COLUMN;
  });
  for (const view of views) {
    view.marks = view.all.filter((mark) => mark.isShown);
    view.stretches = stretchesOf(view.all);
  }
  return left + STRETCH;
}

// Where a lane has events that are not drawn, because the report does not keep them or because they are folded.
function stretchesOf(marks) {
  const stretches = [];
  let open = null;
  marks.forEach((mark, index) => {
    const before = marks[index - 1];
    if (!open && (mark.gap || !mark.isShown)) {
      const start = mark.gap ? COLUMN / 2 : mark.x - STRETCH / 2;
      open = { left: before ? before.x + COLUMN / 2 : start, from: before?.step ?? (mark.gap ? 1 : mark.step) };
      stretches.push(open);
    }
    if (!open) return;
    Object.assign(open, { right: mark.isShown ? mark.x - COLUMN / 2 : mark.x + STRETCH / 2, to: mark.step });
    mark.followsStretch = true;
    if (mark.isShown) open = null;
  });
  return stretches;
}

// What the reader has asked for. It is kept in the browser's history, so that Back and Reload bring it back.

const DEFAULT_QUERY = {
  search: "", finding: null, // of the whole page
  zoom: null, step: null, model: "", // of the axis and the curves
  open: null, measure: 0, // of the heat map; `open` is null until the reader opens or closes a module
  page: 0, isUnfolded: false, mark: null, // of the timeline
  focus: "", // the id of the keyboard's place
};
// A held key changes these faster than browsers let the history be written.
const FLEETING = ["step", "mark", "focus"];
const listeners = [];
let query = {}, saving = 0;

function whenChanged(keys, listener) {
  listeners.push({ keys, listener });
}

function apply(next) {
  const before = query, focused = document.activeElement;
  query = next;
  const differs = (key) => JSON.stringify(before[key]) !== JSON.stringify(next[key]);
  for (const { keys, listener } of listeners) if (keys.some(differs)) listener();
  if (focused && !focused.isConnected) byId(focused.id)?.focus({ preventScroll: true });
}

function save() {
  clearTimeout(saving);
  history.replaceState(query, "");
}

function change(changes) {
  apply({ ...query, ...changes });
  if (!Object.keys(changes).every((key) => FLEETING.includes(key))) return save();
  clearTimeout(saving);
  saving = setTimeout(save, 250);
}

// Like `change`, but Back undoes it and returns to the element `from`.
function go(from, changes) {
  query.focus = from.id;
  save();
  history.pushState(query, "");
  change(changes);
}

function restore() {
  clearTimeout(saving);
  const saved = { ...DEFAULT_QUERY, ...history.state };
  apply({ ...saved });
  if (saved.focus) byId(saved.focus)?.focus();
}

// A search replaces the choice of a finding, and always looks at everything. It may be a list of globs, as in a finding.
function isWanted(text) {
  const holds = (glob) => {
    let rest = text.toLowerCase();
    return glob.split("*").every((part) => rest.includes(part) && (rest = rest.slice(rest.indexOf(part) + part.length), true));
  };
  const search = query.search.trim().toLowerCase();
  return (search.includes("*") ? search.split(", ") : [search]).some(holds);
}

function start() {
  byId("search").addEventListener("input", ({ target }) =>
    change({ search: target.value, finding: null, open: null, page: 0, mark: null }));
  whenChanged(["search"], () => byId("search").value === query.search || (byId("search").value = query.search));
  addEventListener("focusin", ({ target }) => target.id && change({ focus: target.id }));
  addEventListener("popstate", restore);
  restore();
}

// A list that stays up to date, with its filters and its page in the address.
import { address, changed, queryOf, remember } from "./address.js";
import { request } from "./api.js";
import { h, update } from "./dom.js";
import { keepFresh, patiently } from "./live.js";
import { actions, table } from "./widgets.js";

/** Rows must not move under someone who is reading or pointing. */
function isInUse(element) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && element.contains(selection.anchorNode);
  return scrollY > 0 || selected || element.matches(":hover, :focus-within");
}

/**
 * `filters` are fields whose names are the API's, and `fixed` are more of those, which only a link sets.
 * `cells` gives an item's row. `tools` stand above the list.
 */
export async function liveList(page, { path, headings, cells, empty, filters = [], fixed = [], tools = [] }) {
  const [list, news, pager] = [h("div"), h("span"), actions()];
  const controls = filters.map((field) => field.querySelector("[name]"));
  const query = () => {
    const { params } = address();
    return queryOf(Object.fromEntries([...controls.map(({ name }) => name), ...fixed, "cursor"].map((name) => [name, params.get(name)])));
  };
  let shown = { query: null, items: [] };

  function draw(asked, { items, next }, force = false) {
    const hold = !force && asked === shown.query && shown.items.length > 0 && isInUse(list);
    const fresh = new Map(items.map((item) => [item.id, item]));
    shown = { query: asked, items: hold ? shown.items.map((item) => fresh.get(item.id) ?? item) : items };
    const isStale = `${shown.items.map(({ id }) => id)}` !== `${[...fresh.keys()]}`;
    update(news, isStale && h("button", { type: "button", onclick: () => load(true) }, "Show the latest"));
    const rows = shown.items.map((item) => [item.id, ...cells(item)]);
    update(list, rows.length ? table(headings, rows, { class: `list ${path}` }) : h("p", { class: "empty" }, asked ? "Nothing matches." : empty));
    if (!isStale) drawPager(next);
  }

  function drawPager(next) {
    const { params } = address();
    const earlier = (params.get("newer") ?? "").split(".").filter(Boolean);
    const turn = (text, changes) => h("button", { type: "button", "data-key": `${text} ${changes.cursor}`, onclick: () => (location.hash = changed(changes)) }, text);
    update(
      pager,
      params.has("cursor") && turn("Newer", { cursor: earlier.at(-1), newer: earlier.slice(0, -1).join(".") }),
      next && turn("Older", { cursor: next, newer: [...earlier, params.get("cursor")].filter(Boolean).join(".") }),
    );
  }

  async function refresh(force) {
    const asked = query();
    const found = await request(path + asked, { signal: page.signal });
    if (asked === query()) draw(asked, found, force);
  }

  const load = (force) => patiently(page.signal, () => refresh(force)).catch(page.fail);
  const oninput = ({ target }) => {
    remember({ [target.name]: target.value, cursor: "", newer: "" });
    load();
  };
  const form = h("form", { class: "fields", oninput, onsubmit: (event) => event.preventDefault() }, filters);
  await keepFresh(page, 2, refresh);
  return [filters.length > 0 && form, h("div", { class: "actions tools" }, tools, news), list, pager];
}

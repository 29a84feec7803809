// All that a page shows follows from its address, `#/page/id?name=value`, so Back, reload and a shared link keep it.

export function address() {
  const [, page, id, query] = location.hash.match(/^#?\/?([^/?]*)\/?([^?]*)\??(.*)$/s);
  return { page, id: new URLSearchParams(`id=${id}`).get("id"), params: new URLSearchParams(query) };
}

/** Leaves out the empty ones. */
export function queryOf(values) {
  const query = new URLSearchParams(Object.entries(values).filter(([, value]) => value || value === 0));
  return query.size ? `?${query}` : "";
}

export const href = (page, id = "", values = {}) => `#/${page}${id && `/${encodeURIComponent(id)}`}${queryOf(values)}`;

/** This page's address with these changes. */
export function changed(changes) {
  const { page, id, params } = address();
  return href(page, id, { ...Object.fromEntries(params), ...changes });
}

/** Notes changes that the page has made already. */
export const remember = (changes) => history.replaceState(history.state, "", changed(changes));

/** Notes changes, and draws the page again where it is. */
export function redraw(changes = {}) {
  history.replaceState({ scrollY }, "", changed(changes));
  dispatchEvent(new Event("hashchange"));
}

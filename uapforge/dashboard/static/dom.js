// Builds elements. Strings only ever become text nodes, so no name or tag can be markup.

export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

/** Replaces the children. A control with a `data-key` keeps the keyboard focus across a refresh. */
export function fill(element, ...children) {
  const focused = element.contains(document.activeElement) && document.activeElement.dataset.key;
  element.replaceChildren(...children.flat(Infinity).filter((child) => child !== false && child != null));
  if (focused) element.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus();
  return element;
}

export const percent = (rate) => (rate == null ? "" : `${(100 * rate).toFixed(1)}%`);
export const status = (name) => h("span", { class: `status ${name}` }, name);
export const link = (path, text) => h("a", { href: `#${path}`, "data-key": path, class: "id" }, text);
export const options = (values) => values.map((value) => h("option", { value }, value));

export function table(headings, rows, whenEmpty) {
  if (!rows.length) return h("p", { class: "empty" }, whenEmpty);
  const cells = (row) => row.map((cell) => h("td", {}, cell));
  return h("table", {}, h("tr", {}, headings.map((text) => h("th", {}, text))), rows.map((row) => h("tr", {}, cells(row))));
}

let fields = 0;

export function field(label, control, hint = "") {
  control.id = `field-${++fields}`;
  control.setAttribute("aria-describedby", `${control.id}-hint`);
  const below = h("p", { id: `${control.id}-hint`, class: "muted", "data-hint": hint }, hint);
  return h("div", { class: "field" }, h("label", { for: control.id }, label), control, below);
}

/** A form whose errors stand at their fields, or else beside its button. */
export function form(children, action, submit) {
  const button = h("button", { class: "primary" }, action);
  const general = h("span", { class: "error", role: "alert" });
  const element = h("form", { novalidate: true }, children, h("div", { class: "actions" }, button, general));
  const mark = (control, message) => {
    const below = document.getElementById(`${control.id}-hint`);
    control.setAttribute("aria-invalid", Boolean(message));
    below.className = message ? "error" : "muted";
    below.textContent = message || below.dataset.hint;
  };
  element.addEventListener("submit", async (event) => {
    event.preventDefault();
    const controls = () => [...element.querySelectorAll(".field [name]")];
    controls().forEach((control) => mark(control, ""));
    general.textContent = "";
    button.disabled = true;
    try {
      await submit(Object.fromEntries(new FormData(element)));
    } catch (error) {
      for (const { path, message } of error.fields ?? [{ path: "", message: error.message }]) {
        const control = controls().find(({ name }) => path === name || path.startsWith(`${name}.`));
        if (control) mark(control, message);
        else general.append(`${path && `${path}: `}${message}\n`);
      }
      element.querySelector('[aria-invalid="true"]')?.focus();
    } finally {
      button.disabled = false;
    }
  });
  return element;
}

/** A button that shows its own failure beside it. */
export function button(text, action, attributes = {}) {
  const problem = h("span", { class: "error", role: "alert" });
  const onclick = () => Promise.resolve(fill(problem)).then(action).catch((error) => fill(problem, ` ${error.message}`));
  return h("span", {}, h("button", { type: "button", onclick, ...attributes }, text), problem);
}

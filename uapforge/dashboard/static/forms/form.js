// Forms. A control's name is its path in the request, so the server's errors find their fields. The server alone validates.
import { address, remember } from "../address.js";
import { fill, h } from "../dom.js";
import { prose, shownXi } from "../format.js";

let count = 0;

/** `parse` turns what is typed into the request's value. */
export function field(label, control, hint = "", parse = String) {
  Object.assign(control, { id: `field-${++count}`, parse, hint });
  control.setAttribute("aria-describedby", `${control.id}-hint`);
  return h("div", { class: "field" }, h("label", { for: control.id }, label), control, h("p", { id: `${control.id}-hint`, class: "muted" }, prose(hint)));
}

/** Both start with the address's value. */
export const input = (name, attributes = {}) => h("input", { name, value: address().params.get(name), autocomplete: "off", ...attributes });

/** A choice is a value, or a value and its text. */
export function select(name, choices, usual = "") {
  const pairs = choices.map((choice) => [choice].flat());
  const chosen = address().params.get(name) ?? usual;
  if (chosen && !pairs.some(([value]) => value === chosen)) pairs.push([chosen]); // for the server to refuse by name
  return h("select", { name }, pairs.map(([value, text = value]) => h("option", { value, selected: value === chosen }, text)));
}

export const grid = (...fields) => h("div", { class: "fields" }, fields);

/** Folded away, unless one of them has a value: nothing that is sent may be hidden. */
export function more(title, ...children) {
  const element = h("details", {}, h("summary", {}, title), children);
  element.open = controlsOf(element).some(({ value }) => value);
  return element;
}

const controlsOf = (element) => [...element.querySelectorAll(".field [name]")];

function valuesOf(element) {
  const values = {};
  for (const { name, value, parse, type } of controlsOf(element)) {
    if (!value.trim() || type === "file") continue;
    const path = name.split(".");
    const owner = path.slice(0, -1).reduce((inner, key, depth) => (inner[key] ??= /^\d+$/.test(path[depth + 1]) ? [] : {}), values);
    owner[path.at(-1)] = parse(value.trim());
  }
  return values;
}

/** A request as a form's values, for a link that fills the form in. */
export function flattened(request, prefix = "") {
  const pairs = Object.entries(request).flatMap(([key, value]) => {
    if (key === "prior" && typeof value === "string") return [[`${prefix}prior.type`, value]];
    const isBlock = value && typeof value === "object" && (Array.isArray(value) ? key === "threats" : !["tags", "threshold"].includes(key));
    if (isBlock) return Object.entries(flattened(value, `${prefix}${key}.`));
    const parts = value && typeof value === "object" && !Array.isArray(value) ? Object.entries(value).map((pair) => pair.join("=")) : [value ?? "none"].flat();
    return [[prefix + key, key === "xi" && typeof value === "number" ? shownXi(value, request.norm) : parts.join(", ")]];
  });
  return Object.fromEntries(pairs);
}

function mark(control, message) {
  control.setAttribute("aria-invalid", Boolean(message));
  fill(control.nextSibling, prose(message || control.hint)).className = message ? "error" : "muted";
  for (let above = control; message && (above = above.parentElement?.closest("details")); ) above.open = true;
}

function showProblems(element, general, problems) {
  const controls = controlsOf(element);
  const labelled = (option) => controls.find(({ name }) => name.split(".").at(-1) === option.replaceAll("-", "_"))?.labels[0].textContent;
  for (const { path, message } of problems) {
    const text = message.replace(/--([a-z-]+)/g, (flag, option) => (labelled(option) ? `“${labelled(option)}”` : flag));
    const control = controls.find(({ name }) => path === name || path.startsWith(`${name}.`));
    if (control) mark(control, text);
    else general.append(h("div", {}, path && `${path}: `, prose(text)));
  }
  element.querySelector('[aria-invalid="true"]')?.focus();
}

/** Errors stand at their fields, or else beside the button. */
export function form(children, action, send) {
  const [button, general] = [h("button", { class: "primary" }, action), h("div", { class: "error", role: "alert" })];
  const onsubmit = async (event) => {
    event.preventDefault();
    for (const control of controlsOf(element)) mark(control, "");
    fill(general);
    button.disabled = true;
    try {
      await send(valuesOf(element));
    } catch (error) {
      showProblems(element, general, error.problems ?? [{ path: "", message: error.message }]);
    } finally {
      button.disabled = false;
    }
  };
  const element = h("form", { novalidate: true, onsubmit }, children, h("div", { class: "actions" }, button, general));
  return element;
}

/** One that keeps what is typed in the address. */
export function draftForm(children, action, send) {
  const element = form(children, action, send);
  element.oninput = ({ target }) => {
    const xi = target.name.endsWith("norm") && element.elements[target.name.replace(/norm$/, "xi")];
    if (xi) xi.value = ""; // a bound under one norm means nothing under the other
    remember({ [target.name]: target.value, ...(xi && { [xi.name]: "" }) });
  };
  return element;
}

// The pieces that pages share.
import { href } from "./address.js";
import { request, session, SLOW } from "./api.js";
import { chart } from "./chart.js";
import { fill, h } from "./dom.js";
import { prose, short } from "./format.js";

export const status = (name) => h("span", { class: `status ${name}` }, name);
export const muted = (...text) => h("div", { class: "muted" }, text);
export const note = (text, kind = "") => h("p", { class: `note ${kind}` }, prose(text));
export const link = (target, ...text) => h("a", { href: target }, text);
export const idLink = (page, id) => h("a", { href: href(page, id), class: "cell" }, short(id));
export const bar = (value, label = "Progress") => h("progress", { value, "aria-label": label });
export const actions = (...children) => h("div", { class: "actions" }, children);
export const facts = (...parts) => h("p", { class: "facts" }, parts.filter(Boolean).map((part) => h("span", {}, part)));

/** To a form, if the caller may send it. */
export function formLink(text, page, values = {}, primary = false) {
  return session.may("submit") && h("a", { href: href(page, "", values), class: primary ? "button primary" : "button" }, text);
}

/** Each row is its key, then its cells. */
export function table(headings, rows, attributes = {}) {
  const line = ([key, ...cells]) => h("tr", { "data-key": key }, cells.map((cell) => h("td", {}, cell)));
  const head = h("thead", {}, h("tr", {}, headings.map((text) => h("th", {}, text))));
  return h("table", attributes, head, h("tbody", {}, rows.map(line)));
}

/** Shows its own failure beside it, and asks any `question` first. */
export function button(text, action, { question, label } = {}) {
  const problem = h("span", { class: "error", role: "alert" });
  const onclick = async () => {
    if (question && !confirm(question)) return;
    fill(problem);
    element.disabled = true;
    try {
      await action();
    } catch (error) {
      fill(problem, " ", prose(error.message));
    } finally {
      element.disabled = false;
    }
  };
  const element = h("button", { type: "button", onclick, "aria-label": label }, text);
  return h("span", { "data-key": `${text} ${question}`, "data-stateful": true }, element, problem);
}

export function cancelButton(kind, id, consequence) {
  const cancel = () => request(`${kind}s/${id}/cancel`, { method: "POST" });
  return session.may("submit") && button("Cancel", cancel, { question: `Cancel ${kind} ${short(id)}? ${consequence}` });
}

export function deleteButton(kind, id) {
  const remove = () => request(`${kind}s/${id}`, { method: "DELETE" }).then(() => (location.hash = href(`${kind}s`)));
  return session.may("admin") && button("Delete", remove, { question: `Delete ${kind} ${short(id)} with all that it left?` });
}

export function download(text, path, name, label) {
  const save = async () => {
    const url = URL.createObjectURL(await request(path, { read: "blob", seconds: 1800 }));
    h("a", { href: url, download: name.replaceAll("/", "-") }).click();
    setTimeout(() => URL.revokeObjectURL(url), 10_000);
  };
  return button(text, save, { label });
}

/** The body of the server's own report, whose templates have escaped users' text. Its charts and ids come alive. */
export async function report(path, signal) {
  const page = await request(`${path}/report`, { ...SLOW, read: "text", signal });
  const body = page.slice(page.indexOf("<article>")); // its inline style would break this page's policy
  const article = document.adoptNode(new DOMParser().parseFromString(body, "text/html").querySelector("article"));
  for (const picture of article.querySelectorAll("[data-chart]")) picture.replaceWith(chart(JSON.parse(picture.dataset.chart)));
  for (const cell of article.querySelectorAll('[data-job]:not([data-job=""])')) fill(cell, link(href("job", cell.dataset.job), cell.textContent));
  return article;
}

// The public API. The token travels in a header, never in a URL or cookie, so no other site can act with it.
import { h } from "./dom.js";

export const session = {
  caller: null,
  get token() {
    return sessionStorage.getItem("token");
  },
};

export function signOut() {
  sessionStorage.removeItem("token");
  location.reload();
}

export class Refusal extends Error {
  constructor(status, detail) {
    const path = (problem) => problem.loc.slice(1).join(".");
    const fields = Array.isArray(detail) ? detail.map((problem) => ({ path: path(problem), message: problem.msg, choices: problem.choices })) : undefined;
    super(fields ? fields.map(({ message }) => message).join("\n") : detail);
    Object.assign(this, { status, fields });
  }
}

export const isOutage = (error) => !(error instanceof Refusal) || error.status >= 500;

export async function request(path, { json, token = session.token, headers = {}, ...options } = {}) {
  const banner = document.getElementById("offline");
  if (json) Object.assign(headers, { "Content-Type": "application/json" });
  const init = { body: json && JSON.stringify(json), ...options, headers: { ...headers, Authorization: `Bearer ${token}` } };
  const response = await fetch(`v1/${path}`, init).catch((error) => {
    banner.hidden = error.name === "AbortError";
    throw error;
  });
  banner.hidden = response.status < 502;
  if (response.status === 401 && token === session.token) signOut();
  if (response.ok) return response;
  throw new Refusal(response.status, (await response.json().catch(() => ({}))).detail ?? response.statusText);
}

export const get = async (path, options) => (await request(path, options)).json();
export const post = (path, json) => get(path, { method: "POST", json });
export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

/** Calls `refresh` until it returns true or the page is left. Outages are waited out. */
export async function keepFresh(signal, seconds, refresh) {
  while (!signal.aborted) {
    try {
      if (await refresh()) return;
    } catch (error) {
      if (!isOutage(error)) throw error;
    }
    await pause(seconds);
  }
}

/** A job's events until it ends, resuming after a lost connection. */
export function follow(id, signal, onEvents) {
  let last = "0";
  return keepFresh(signal, 1, async () => {
    const response = await request(`jobs/${id}/events`, { signal, headers: { "Last-Event-ID": last } });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
      const blocks = (rest + chunk.value).split("\n\n");
      rest = blocks.pop();
      const events = blocks.filter((block) => /^data: /m.test(block));
      if (!events.length) continue;
      last = events.at(-1).match(/^id: (.*)$/m)[1];
      if (await onEvents(events.map((block) => JSON.parse(block.match(/^data: (.*)$/m)[1])))) return true;
    }
  });
}

export async function showImage(image, path) {
  const previous = image.src;
  image.src = URL.createObjectURL(await (await request(path)).blob());
  image.hidden = false;
  URL.revokeObjectURL(previous);
}

export async function save(path, name) {
  const href = URL.createObjectURL(await (await request(path)).blob());
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
}

/** The body of the server's own HTML report, whose templates have escaped users' text. */
export async function report(path) {
  const page = await (await request(`${path}/report`)).text();
  const body = page.slice(page.indexOf("<article>")); // its inline style would break this page's policy
  return new DOMParser().parseFromString(body, "text/html").querySelector("article");
}

/** With XMLHttpRequest, as fetch reports no progress for an upload. */
export function upload(kind, name, body, onProgress = () => {}, choices = {}) {
  return new Promise((resolve, reject) => {
    const sending = new XMLHttpRequest();
    sending.open("POST", `v1/${kind}s?${new URLSearchParams({ name, ...choices })}`);
    sending.setRequestHeader("Authorization", `Bearer ${session.token}`);
    sending.responseType = "json";
    sending.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    sending.onerror = () => reject(new Error("The upload was cut off, and nothing was kept. Try again."));
    sending.onload = () =>
      sending.status < 300 ? resolve(sending.response) : reject(new Refusal(sending.status, sending.response?.detail ?? sending.statusText));
    sending.send(body);
  });
}

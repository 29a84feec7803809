// Every request to the public API, with its time-out and retries.
// The token travels in a header, never in a URL or cookie, so no other site can act with it.

const TRIES = 3;
const SECONDS = 10;
const SILENT_UPLOAD_SECONDS = 30;
/** For what the server has to draw, load or send at length. */
export const SLOW = { seconds: 120 };

export const session = {
  caller: null,
  get token() {
    return sessionStorage.getItem("token");
  },
  may(role) {
    const roles = ["read", "submit", "admin"];
    return roles.indexOf(this.caller.role) >= roles.indexOf(role);
  },
};

export function signOut() {
  sessionStorage.removeItem("token");
  location.reload();
}

/** The server has said no. `problems` has the path of each field at fault. */
export class Refusal extends Error {
  constructor(status, detail) {
    const listed = Array.isArray(detail) ? detail : [{ loc: [], msg: detail }];
    const problems = listed.map(({ loc, msg, choices }) => ({ path: loc.slice(1).join("."), message: msg, choices }));
    super(problems.map(({ message }) => message).join("\n"));
    Object.assign(this, { status, problems });
  }
}

/** A fault in one field, which a form shows as it does the server's. */
export const refusal = (path, msg, status = 422) => new Refusal(status, [{ loc: ["", path], msg }]);

/** The same request may work later. */
export class Outage extends Error {}

function failure(status, detail) {
  if (status < 500) return new Refusal(status, detail ?? `The request was refused with status ${status}.`);
  if (detail) return new Outage(`The server cannot answer now: ${detail}.`);
  return new Outage(status === 500 ? "The server failed with an error; its log has the cause." : `The server does not answer (status ${status}).`);
}

export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

async function attempt(path, { read = "json", seconds = SECONDS, token = session.token, headers, signal, ...init }) {
  const timeout = AbortSignal.timeout(1000 * seconds);
  let response;
  try {
    const either = AbortSignal.any(signal ? [signal, timeout] : [timeout]);
    response = await fetch(`v1/${path}`, { ...init, signal: either, headers: { ...headers, Authorization: `Bearer ${token}` } });
    if (response.ok) return response.status === 204 ? null : await response[read]();
  } catch {
    signal?.throwIfAborted();
    throw new Outage(timeout.aborted ? `The server does not answer within ${seconds} s.` : "The server does not answer.");
  }
  if (response.status === 401 && token === session.token) signOut();
  throw failure(response.status, (await response.json().catch(() => null))?.detail);
}

/** Every change that the API offers may be repeated, given its idempotency key. */
export async function request(path, { json, ...options } = {}) {
  const body = json && { body: JSON.stringify(json), headers: { ...options.headers, "Content-Type": "application/json" } };
  for (let tried = 1; ; tried++) {
    try {
      return await attempt(path, { ...options, ...body });
    } catch (error) {
      if (!(error instanceof Outage) || tried === TRIES) throw error;
    }
    await pause(tried / 2);
  }
}

/** One request has one key until its reply has come, across clicks and reloads. So a lost reply cannot make two jobs. */
export async function submit(path, json) {
  const slot = `${path} ${JSON.stringify(json)}`;
  const key = sessionStorage.getItem(slot) ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
  sessionStorage.setItem(slot, key);
  try {
    const reply = await request(path, { method: "POST", json, headers: { "Idempotency-Key": key } });
    sessionStorage.removeItem(slot);
    return reply;
  } catch (error) {
    if (error instanceof Refusal) sessionStorage.removeItem(slot);
    else error.message += " Submit again: if it did arrive, it will not run twice.";
    throw error;
  }
}

/** With XMLHttpRequest, as fetch reports no progress for an upload. The check that follows may take long. */
export function upload(path, body, onProgress) {
  const sending = new XMLHttpRequest();
  let silence;
  const watch = (fraction) => {
    clearTimeout(silence);
    if (fraction < 1) silence = setTimeout(() => sending.abort(), 1000 * SILENT_UPLOAD_SECONDS);
    onProgress(fraction);
  };
  return new Promise((resolve, reject) => {
    sending.open("POST", `v1/${path}`);
    sending.setRequestHeader("Authorization", `Bearer ${session.token}`);
    Object.assign(sending, { responseType: "json", timeout: 3_700_000 });
    sending.upload.onprogress = (event) => watch(event.loaded / event.total);
    sending.onloadend = () => {
      clearTimeout(silence);
      if (!sending.status) reject(new Outage("The upload was cut off. Try again."));
      else if (sending.status >= 300) reject(failure(sending.status, sending.response?.detail));
      else resolve(sending.response);
    };
    watch(0);
    sending.send(body);
  });
}

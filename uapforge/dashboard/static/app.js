// Signing in, and which page the address names.
import { address, href } from "./address.js";
import { Refusal, refusal, request, session, signOut } from "./api.js";
import { fill, h } from "./dom.js";
import { field, form } from "./forms/form.js";
import { gateForm } from "./forms/gate.js";
import { attackForm, hardeningForm, patchForm } from "./forms/job.js";
import { sweepForm } from "./forms/sweep.js";
import { keepFresh, patiently, setNotice } from "./live.js";
import { gatePage, gatesPage } from "./pages/gates.js";
import { jobPage } from "./pages/job.js";
import { comparePage, jobsPage } from "./pages/jobs.js";
import { libraryPage } from "./pages/library.js";
import { modelPage, modelsPage } from "./pages/models.js";
import { sweepPage, sweepsPage } from "./pages/sweeps.js";
import { link, note } from "./widgets.js";

/** Under each entry of the menu. A page is given `{ id, params, signal, get, fail }`, and gives its content. */
const SECTIONS = {
  models: { models: modelsPage, model: modelPage },
  gates: { gates: gatesPage, gate: gatePage, "new-gate": gateForm },
  jobs: { jobs: jobsPage, job: jobPage, compare: comparePage, new: attackForm, patch: patchForm, harden: hardeningForm },
  sweeps: { sweeps: sweepsPage, sweep: sweepPage, "new-sweep": sweepForm },
  library: { library: libraryPage },
};
const FORMS = [gateForm, attackForm, patchForm, hardeningForm, sweepForm];
const main = document.querySelector("main");
let leaving = new AbortController();

function signInPage() {
  const hint = "On the server's machine, `uapforge token` prints one. It is kept until this tab closes.";
  const invalid = () => refusal("token", `That token is not valid. ${hint}`, 401);
  const signIn = async ({ token = "" }) => {
    if (!/^[ -~]+$/.test(token)) throw invalid();
    await request("me", { token }).catch((error) => Promise.reject(error.status === 401 ? invalid() : error));
    sessionStorage.setItem("token", token);
    start();
  };
  const token = h("input", { name: "token", type: "password", autocomplete: "off" });
  fill(main, h("div", { class: "narrow" }, h("h1", {}, "Sign in"), form(field("Token", token, hint), "Sign in", signIn)));
  token.focus();
}

async function route() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const { page: name, id, params } = address();
  const [section, pages] = Object.entries(SECTIONS).find(([, each]) => Object.hasOwn(each, name)) ?? ["models", { [name]: modelsPage }];
  for (const anchor of document.querySelectorAll("nav a")) anchor.ariaCurrent = anchor.hash === href(section) ? "page" : null;
  const fail = (error) => {
    if (signal.aborted) return;
    fill(main, note(error.message, "failed"), link(href(section), "Back to the list"));
    if (!(error instanceof Refusal)) reportError(error);
  };
  const get = (path, options) => patiently(signal, () => request(path, { signal, ...options }));
  const scrolled = history.state?.scrollY ?? 0;
  fill(main, h("p", { class: "empty" }, "Loading…"));
  try {
    if (FORMS.includes(pages[name]) && !session.may("submit")) throw new Refusal(403, "Your token may only read. Starting work needs one with the role submit.");
    fill(main, await pages[name]({ id, params, signal, get, fail })).focus({ preventScroll: true });
    document.title = `${main.querySelector("h1").textContent} · uapforge`;
    scrollTo(0, scrolled);
  } catch (error) {
    fail(error);
  }
}

async function start() {
  const always = { signal: new AbortController().signal, fail: reportError };
  session.caller = await patiently(always.signal, () => request("me"));
  fill(document.getElementById("caller"), `${session.caller.project} · ${session.caller.role}`);
  document.querySelector("nav").hidden = false;
  addEventListener("hashchange", route);
  route();
  keepFresh(always, 3, async () => {
    const { items } = await request("workers");
    setNotice(items.length ? "" : "No worker is running, so jobs wait. Start one with `uapforge worker`.");
  });
}

history.scrollRestoration = "manual"; // the browser would try before the page has loaded
addEventListener("scrollend", () => history.replaceState({ scrollY }, ""));
document.getElementById("sign-out").onclick = signOut;
session.token ? start() : signInPage();

// Signing in, and which page the address names.
import { get, isOutage, keepFresh, session, signOut } from "./api.js";
import { field, fill, form, h, link } from "./dom.js";
import { jobPage } from "./job.js";
import { comparePage, jobsPage } from "./jobs.js";
import { libraryPage } from "./library.js";
import { hardenPage, newJobPage } from "./new-job.js";
import { sweepPage, sweepsPage } from "./sweeps.js";

const PAGES = { jobs: jobsPage, job: jobPage, new: newJobPage, harden: hardenPage, compare: comparePage, library: libraryPage, sweeps: sweepsPage, sweep: sweepPage };
const main = document.querySelector("main");
let leaving = new AbortController();

function signInPage() {
  const token = h("input", { name: "token", type: "password", autocomplete: "off" });
  const hint = "On the server's machine, `uapforge token` prints one. It is kept until this tab closes.";
  const submit = async (values) => {
    await get("me", { token: values.token.trim() }).catch((error) => {
      throw error.status === 401 ? { fields: [{ path: "token", message: `That token is not valid. ${hint}` }] } : error;
    });
    sessionStorage.setItem("token", values.token.trim());
    await route();
  };
  fill(main, h("div", { class: "narrow" }, h("h1", {}, "Sign in"), form(field("Token", token, hint), "Sign in", submit)));
  token.focus();
}

async function route() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  if (!session.token) return signInPage();
  const [, name = "jobs", id = ""] = location.hash.split("/");
  for (const anchor of document.querySelectorAll("nav a")) anchor.ariaCurrent = anchor.hash === `#/${name}` ? "page" : null;
  const view = h("div");
  fill(main, view).focus();
  try {
    await keepFresh(signal, 2, async () => {
      session.caller ??= await get("me");
      fill(document.getElementById("caller"), `${session.caller.project} · ${session.caller.role}`);
      document.querySelector("nav").hidden = false;
      await (Object.hasOwn(PAGES, name) ? PAGES[name] : jobsPage)(view, signal, encodeURIComponent(id));
      return true;
    });
  } catch (error) {
    if (!isOutage(error)) fill(view, h("p", { class: "note failed" }, error.message), link("/jobs", "Back to the jobs"));
  }
}

document.getElementById("sign-out").addEventListener("click", signOut);
addEventListener("hashchange", route);
route();

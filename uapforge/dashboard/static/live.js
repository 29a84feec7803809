// Keeps a page up to date, and says so in the banner while it cannot.
import { Outage, pause } from "./api.js";
import { h, update } from "./dom.js";
import { prose } from "./format.js";

const PATIENCE_SECONDS = 5;
const outages = new Map();
let notice = "";

function drawBanner() {
  const [outage] = outages.values();
  const text = outage ? `${outage} This page keeps trying, and no job is lost.` : notice;
  update(document.getElementById("banner"), text && h("p", { class: "note" }, prose(text)));
}

/** Shown whenever no outage is. */
export function setNotice(text) {
  notice = text;
  drawBanner();
}

/** What `load` gives, once the server has answered. Outages are waited out until `signal` aborts. */
export async function patiently(signal, load) {
  const own = Symbol();
  const say = (text) => {
    text && !signal.aborted ? outages.set(own, text) : outages.delete(own);
    drawBanner();
  };
  const slow = setTimeout(() => say(outages.get(own) ?? "The server does not answer."), 1000 * PATIENCE_SECONDS);
  try {
    for (;;) {
      signal.throwIfAborted();
      try {
        const loaded = await load();
        signal.throwIfAborted();
        return loaded;
      } catch (error) {
        if (!(error instanceof Outage)) throw error;
        say(error.message);
      }
      await pause(1);
    }
  } finally {
    clearTimeout(slow);
    say("");
  }
}

/**
 * Calls `refresh` until it returns true or the page is left, and resolves after the first time.
 * A refresh that takes long is followed by a long pause, and a hidden tab waits.
 */
export async function keepFresh(page, seconds, refresh) {
  const once = async () => {
    const began = performance.now();
    const done = await patiently(page.signal, refresh);
    return done || Math.max(seconds, Math.min(10, (performance.now() - began) / 500));
  };
  const repeat = async (wait) => {
    while (wait !== true) {
      await pause(wait);
      page.signal.throwIfAborted();
      if (!document.hidden) wait = await once();
    }
  };
  repeat(await once()).catch(page.fail);
}

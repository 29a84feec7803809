// Values as a person would write them.
import { h } from "./dom.js";

export const percent = (rate) => (rate == null ? "–" : `${(100 * rate).toFixed(1)}%`);
export const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: value < 1000 ? 3 : undefined, maximumFractionDigits: value < 1000 ? undefined : 0 });
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const date = (moment) => (moment ? new Date(moment).toLocaleString("sv", { dateStyle: "short", timeStyle: "short" }) : "");
export const short = (id) => id.slice(0, 8);

export function duration(seconds) {
  if (seconds < 100) return `${Math.round(seconds)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** Under L∞, in levels where it is a whole number of them. */
export function shownXi(xi, norm = "linf") {
  const levels = Math.round(xi * 255);
  return norm === "linf" && Math.abs(xi * 255 - levels) < 1e-4 ? `${levels}/255` : `${xi}`;
}

/** A message of the server's, which puts commands between backticks. */
export const prose = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));

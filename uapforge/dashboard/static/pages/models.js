// Which models are weak, and whether that is getting better: all of them, and one name's history.
import { href, redraw } from "../address.js";
import { request, session } from "../api.js";
import { chart } from "../chart.js";
import { h, update } from "../dom.js";
import { counted, date, percent } from "../format.js";
import { field, select } from "../forms/form.js";
import { keepFresh } from "../live.js";
import { actions, bar, button, formLink, link, muted, status, table } from "../widgets.js";

const TRENDS = { better: "better", worse: "worse", unclear: "no clear change" };

function verdict({ gate }) {
  return gate ? h("a", { href: href("gate", gate.id), title: gate.finding }, status(gate.status)) : muted("not gated");
}

function rate(measured) {
  if (!measured) return muted("not attacked");
  const doubt = !measured.thorough && h("span", { class: "muted", title: "Only a short or doubtful attack has run" }, " or more");
  return [link(href("job", measured.job), percent(measured.fooling_rate)), doubt, bar(measured.fooling_rate, "Fooling rate")];
}

const circumstances = (series) => `${series.threat}, on ${series.images}`;

function trend({ versions }, series) {
  if (!series?.trend) return muted(versions.length > 1 ? "no like result before" : "first version");
  const before = versions.slice(0, -1).findLast(({ measurements }) => series.id in measurements);
  const was = `version ${before.version}: ${percent(before.measurements[series.id].fooling_rate)}`;
  return [h("span", { class: `status ${series.trend}` }, TRENDS[series.trend]), muted(was)];
}

function overviewRow(history) {
  const [now, [series], copy] = [history.versions.at(-1), history.series, history.copies.at(-1)];
  const [measured, copied] = [now, copy].map((version) => version?.measurements[series?.id]);
  return [
    history.name,
    [link(href("model", history.name), history.name), now.version && [muted(`version ${now.version}`), muted(date(now.created_at).slice(0, 10))]],
    [rate(measured), measured && muted(circumstances(series))],
    percent(measured?.clean_accuracy),
    verdict(now),
    trend(history, series),
    copy && [copied && h("div", {}, `${percent(copied.fooling_rate)}${copied.thorough ? "" : " or more"} fooled`), verdict(copy)],
  ];
}

function summary(histories) {
  const count = (test) => histories.filter(test).length;
  const gated = (name) => count(({ versions }) => versions.at(-1).gate?.status === name);
  const moved = (name) => count(({ series }) => series[0]?.trend === name);
  const [failed, passed] = [gated("failed"), gated("passed")];
  const change = moved("better") + moved("worse") > 0 && ` Since the version before: ${moved("better")} better, ${moved("worse")} worse.`;
  return [`${counted(histories.length, "model")}. At the last gate: ${failed} failed, ${passed} passed, ${histories.length - failed - passed} undecided or not gated.`, change];
}

function firstSteps() {
  const steps = [[link(href("library"), "Upload"), " a model and a few thousand of the images that it works on."], "Gate it. Most models fail.", "Harden it from the gate's page, and gate the copy."];
  return [h("p", {}, "No models yet."), session.may("submit") && h("ol", {}, steps.map((step) => h("li", {}, step)))];
}

export async function modelsPage(page) {
  const content = h("div");
  let order;
  await keepFresh(page, 5, async () => {
    const histories = [];
    for (let cursor = 0; cursor !== null; ) {
      const { items, next } = await request(`history?limit=100&cursor=${cursor}`, { signal: page.signal });
      histories.push(...items);
      cursor = next;
    }
    const weakness = ({ versions, series }) => versions.at(-1).measurements[series[0]?.id]?.fooling_rate ?? -1;
    // Weakest first, once: rows do not move while the page is open.
    order = [...new Set([...(order ?? []), ...histories.toSorted((a, b) => weakness(b) - weakness(a)).map(({ name }) => name)])];
    histories.sort((a, b) => order.indexOf(a.name) - order.indexOf(b.name));
    const headings = ["Model", "Fooled by one δ", "Accuracy", "Last gate", "Trend", "Hardened copy"];
    update(content, histories.length ? [h("p", {}, summary(histories)), table(headings, histories.map(overviewRow), { class: "list models" })] : firstSteps());
  });
  return [h("h1", {}, "Models"), actions(formLink("Gate a model", "new-gate", {}, true), formLink("Attack", "new"), formLink("Upload", "library")), content];
}

function chartOf({ versions, copies }, series) {
  const all = [...versions, ...copies];
  const points = (some, key) => some.map((version) => [all.indexOf(version), version.measurements[series.id]?.[key]]).filter(([, y]) => y != null);
  const lines = [
    { label: "fooled", colour: 3, points: points(versions, "fooling_rate") },
    { label: "clean accuracy", colour: 0, points: points(versions, "clean_accuracy") },
    { label: "fooled, a hardened copy", colour: 1, dots: true, points: points(copies, "fooling_rate") },
    { label: "clean accuracy, a hardened copy", colour: 6, dots: true, points: points(copies, "clean_accuracy") },
  ];
  const names = [...versions.map(({ version }) => (version ? `version ${version}` : "on the hub")), ...copies.map((_, index) => `copy ${index + 1}`)];
  return { x_label: "versions, oldest first", y_label: "share of held-out images", x_names: names, lines };
}

function versionRows(history, series) {
  const { name, versions, copies } = history;
  const figures = (version) => [date(version.created_at), rate(version.measurements[series?.id]), percent(version.measurements[series?.id]?.clean_accuracy), verdict(version)];
  const adopt = (copy) => {
    const question = `New jobs on ${name} will use this copy. The present version is kept. Go on?`;
    const change = () => request(`models/${name}`, { method: "PUT", json: { sha256: copy.sha256 } }).then(() => redraw());
    return session.may("submit") && versions[0].version && button("Make it the next version", change, { question });
  };
  const own = versions.map((each) => [`version ${each.version}`, [each.version ?? "on the hub", each.hardened_from && muted("hardened")], ...figures(each), ""]);
  const copied = copies.map((each, index) => [each.sha256, [`copy ${index + 1}`, muted(link(href("model", each.name), each.name))], ...figures(each), adopt(each)]);
  return [...own, ...copied].reverse();
}

export async function modelPage(page) {
  const [chooser, finding, list, drawing] = [h("div"), h("p"), h("div"), chart({ lines: [] })];
  let offered;
  await keepFresh(page, 5, async () => {
    const history = await request(`history/${encodeURIComponent(page.id)}`, { signal: page.signal });
    const series = history.series.find(({ id }) => id === page.params.get("series")) ?? history.series[0];
    if (series && offered !== (offered = `${series.id} ${history.series.length}`)) {
      const control = select("series", history.series.map((each) => [each.id, circumstances(each)]), series.id);
      control.onchange = () => redraw({ series: control.value });
      chooser.replaceChildren(field("Results", control, "Only results under one threat, on the same images, are compared."));
    }
    update(finding, series ? series.trend && h("span", {}, "The current version: ", trend(history, series)) : "No attack on this model has a result yet.");
    drawing.hidden = !series;
    if (series) drawing.show(chartOf(history, series));
    update(list, table(["Version", "Date", "Fooled by one δ", "Accuracy", "Last gate", ""], versionRows(history, series), { class: "list versions" }));
  });
  const model = { model: page.id };
  const starts = [formLink("Gate", "new-gate", model, true), formLink("Attack", "new", model), formLink("Fit a patch", "patch", model), formLink("Harden", "harden", model)];
  const related = link(href("jobs", "", model), "Its jobs");
  return [h("h1", {}, page.id), actions(starts, formLink("Sweep", "new-sweep", { "spec.model": page.id }), related), chooser, finding, drawing, list];
}

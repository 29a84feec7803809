// The uploaded models, datasets and perturbations, with their versions.
import { href } from "../address.js";
import { request, session } from "../api.js";
import { fill, h } from "../dom.js";
import { counted, date, shownXi } from "../format.js";
import { uploadForm } from "../forms/upload.js";
import { button, download, formLink, link, muted, table } from "../widgets.js";

const KINDS = [
  ["model", "Models", "None yet. Jobs can also name a hub model, such as timm/resnet18.tv_in1k."],
  ["dataset", "Images", "None yet."],
  ["perturbation", "Perturbations", "None yet. A job's own δ needs no upload: name it by the job's id."],
];

function contents({ summary }) {
  const { skipped = [], unused = [], files = {}, input_size: size, shape, images, outputs, classes, repeats, linf } = summary;
  const facts = [
    size && `takes ${size.join("×")}, gives ${counted(outputs, "output")}`,
    summary.task?.replace("_", "-"),
    summary.parent && `hardened from ${summary.parent}`,
    images && `${counted(images, "image")}, ${classes ? `${classes} classes from ${summary.labels_from?.replace(/^folders:\d+$/, "folder names") ?? "its labels"}` : "no labels"}`,
    summary.split && `split ${summary.split}`,
    repeats > 0 && counted(repeats, "repeat"),
    shape && `${shape.join("×")}, ${summary.patch ? "a patch" : `L∞ ${shownXi(Number(linf.toPrecision(7))).replace(/(\.\d{4})\d+/, "$1")}`}`,
    summary.fitted_on?.length > 0 && `fitted on ${summary.fitted_on.join(", ")}`,
    summary.finished === false && "from an unfinished job",
  ];
  const left = (entries, kind) => entries.slice(0, 20).map(({ name, reason }) => h("div", { class: kind }, `Not used: ${name} (${reason})`));
  return [
    facts.filter(Boolean).join(" · "),
    Object.entries(files).map(([name, sha256]) => muted(`SHA-256 of ${name}: `, h("code", {}, sha256))),
    summary.unconfirmed && muted("Its task is not stated, so jobs need images with labels, or a task of their own."),
    summary.cannot_be_attacked && h("div", { class: "error" }, `It has no gradients, so attacks are weaker: ${summary.cannot_be_attacked}`),
    left(skipped, "error"),
    summary.skipped_count > 20 && h("div", { class: "error" }, `And ${summary.skipped_count - 20} more.`),
    left(unused, "muted"),
  ];
}

/** What a name meant before, fetched when it is opened. */
function earlierVersions(kind, { name }, refresh) {
  const list = h("div");
  const change = (text, method, path, question) => button(text, () => request(`${kind}s/${name}/versions/${path}`, { method }).then(refresh), { question });
  const row = ({ version, ...asset }) => [
    version,
    [version, muted(date(asset.created_at))],
    contents(asset),
    session.may("submit") && change("Restore", "POST", `${version}/restore`, `Make ${name} mean version ${version} again?`),
    session.may("admin") && change("Delete", "DELETE", version, `Delete version ${version} of ${name} for good?`),
  ];
  const ontoggle = () =>
    request(`${kind}s/${name}/versions`).then(
      ({ items }) => fill(list, items.length > 1 ? table(["Version", "Contents", "", ""], items.slice(1).map(row)) : "None is left."),
      (error) => fill(list, h("p", { class: "error" }, error.message)),
    );
  return h("details", { ontoggle }, h("summary", {}, "Earlier versions"), list);
}

async function section(page, [kind, title, empty]) {
  const [list, done] = [h("div"), h("div", { role: "status" })];
  const remove = ({ name, version }) => {
    const question = `Delete ${name}${version > 1 ? " and its earlier versions" : ""}?`;
    return button("Delete", () => request(`${kind}s/${name}`, { method: "DELETE" }).then(refresh), { question, label: `Delete ${name}` });
  };
  const row = (asset) => {
    const { name, version, summary } = asset;
    const file = summary.job && session.may("submit") && download("Download", `models/${name}/download`, `${name}.zip`, `Download ${name}`);
    const size = `${(asset.size / 1e6).toFixed(1)} MB`;
    const named = [kind === "model" ? link(href("model", name), name) : name, muted(`version ${version}, ${size}`), muted(date(asset.created_at))];
    return [name, named, [contents(asset), file, version > 1 && earlierVersions(kind, asset, refresh)], session.may("admin") && remove(asset)];
  };
  async function refresh() {
    const { items } = await page.get(`${kind}s`);
    fill(list, items.length ? table(["Name", "Contents", ""], items.map(row), { class: "list uploads" }) : h("p", { class: "empty" }, empty));
  }
  const onDone = async ({ name }) => {
    await refresh();
    fill(done, h("p", { class: "actions" }, `Uploaded ${name}.`, kind === "model" && formLink("Gate it", "new-gate", { model: name })));
  };
  await refresh();
  return h("section", { "aria-label": title }, h("h2", {}, title), list, session.may("submit") && uploadForm(kind, onDone), done);
}

export async function libraryPage(page) {
  return [h("h1", {}, "Uploads"), await Promise.all(KINDS.map((kind) => section(page, kind)))];
}

// Uploading, listing and deleting models, datasets and perturbations.
import { get, request, save, session, upload } from "./api.js";
import { button, field, fill, form, h, options, table } from "./dom.js";
import { tarOf } from "./tar.js";

const KINDS = [
  ["model", "Models", "A zip or tar of a model folder. For a checkpoint or ONNX file, use `uapforge models add`.", "None yet. Jobs can also name a hub model, such as timm/resnet18.tv_in1k."],
  ["dataset", "Images", "A zip or tar of images, an .npz or a Parquet file.", "None yet. Upload some below."],
  ["perturbation", "Perturbations", "An .npy or safetensors file.", "None yet. A job's own δ needs no upload: name it by the job's id."],
];

const CHOICES = { split: "Split", images_from: "Images from", labels_from: "Labels from" };

function contents({ summary: { skipped = [], unused = [], files = {}, unconfirmed, ...facts } }) {
  const fact = ([key, value]) => `${key.replaceAll("_", " ")}: ${Array.isArray(value) ? value.join(key === "fitted_on" ? ", " : "×") : value}`;
  const left = (entries, kind) => entries.slice(0, 20).map(({ name, reason }) => h("div", { class: kind }, `Not used: ${name} (${reason})`));
  return [
    Object.entries(facts).filter(([, value]) => value).map(fact).join(" · "),
    Object.entries(files).map(([name, sha256]) => h("div", { class: "muted" }, `SHA-256 of ${name}: `, h("code", {}, sha256))),
    unconfirmed && h("div", { class: "error" }, `Jobs need images with labels, as ${unconfirmed}.`),
    left(skipped, "error"),
    left(unused, "muted"),
  ];
}

/** What a name meant before, fetched when it is opened. */
function earlierVersions(kind, { name }, refresh) {
  const list = h("div");
  const change = (text, method, path, question) => button(text, async () => confirm(question) && request(`${kind}s/${name}/versions/${path}`, { method }).then(refresh));
  const row = (asset) => [
    asset.version,
    contents(asset),
    session.caller.role !== "read" && change("Restore", "POST", `${asset.version}/restore`, `Make ${name} mean version ${asset.version} again?`),
    session.caller.role === "admin" && change("Delete", "DELETE", asset.version, `Delete version ${asset.version} of ${name} for good?`),
  ];
  const ontoggle = async () => fill(list, table(["Version", "Contents", "", ""], (await get(`${kind}s/${name}/versions`)).items.slice(1).map(row), "None is left."));
  return h("details", { ontoggle }, h("summary", {}, "Earlier versions"), list);
}

async function section([kind, title, hint, whenEmpty]) {
  const list = h("div");
  const remove = ({ name, version }) =>
    button("Delete", async () => confirm(`Delete ${name}${version > 1 ? " and its earlier versions" : ""}?`) && request(`${kind}s/${name}`, { method: "DELETE" }).then(refresh), { "aria-label": `Delete ${name}` });
  const download = ({ name }) => button("Download", () => save(`models/${name}/download`, `${name}.zip`), { "aria-label": `Download ${name}` });
  async function refresh() {
    const row = (asset) => [
      h("span", { class: "id" }, asset.name),
      asset.version,
      [contents(asset), asset.summary.job && download(asset), asset.version > 1 && earlierVersions(kind, asset, refresh)],
      h("span", { class: "id" }, `${(asset.size / 1e6).toFixed(1)} MB`),
      session.caller.role === "admin" && remove(asset),
    ];
    fill(list, table(["Name", "Version", "Contents", "Size", ""], (await get(`${kind}s`)).items.map(row), whenEmpty));
  }

  // The server's questions about the chosen dataset become fields, and go when another is chosen.
  const questions = h("div", { class: "fields" });
  const onchange = () => fill(questions);
  const ask = ({ path, choices }) => {
    questions.querySelector(`[name="${path}"]`)?.parentElement.remove();
    questions.append(field(CHOICES[path], h("select", { name: path }, h("option", { value: "" }, "Choose…"), options(choices))));
  };
  const [file, folder] = [h("input", { name: "file", type: "file", onchange }), h("input", { type: "file", webkitdirectory: true, onchange })];
  const [bar, doing] = [h("progress", { hidden: true, "aria-label": "Upload" }), h("p", { class: "muted", role: "status" })];
  const fields = [field("Name", h("input", { name: "name" }), "Letters, digits, dots, dashes, underscores"), field("File", file, hint), kind !== "perturbation" && field("Or a folder", folder)];
  const sender = form([h("div", { class: "fields" }, fields), questions, bar, doing], `Upload ${kind}`, async ({ name, ...values }) => {
    const body = file.files[0] ?? (folder.files.length ? tarOf(folder.files) : null);
    if (!body) throw { fields: [{ path: "file", message: "Choose a file or a folder." }] };
    const taken = (await get(`${kind}s`)).items.some((asset) => asset.name === name);
    if (taken && !confirm(`There is a ${kind} named ${name}. New jobs will use this upload instead, and the other is kept as an earlier version. Go on?`)) return;
    const onProgress = (fraction) => {
      Object.assign(bar, { hidden: false, value: fraction });
      fill(doing, fraction < 1 ? "Uploading…" : "Checking…");
    };
    try {
      await upload(kind, name, body, onProgress, Object.fromEntries(Object.entries(values).filter(([key, value]) => key in CHOICES && value)));
    } catch (error) {
      for (const problem of error.fields ?? []) {
        if (problem.choices) ask(Object.assign(problem, { message: problem.message.replace(/\. Set \w+ \(--.*/s, ".") }));
        else if (problem.path !== "name") problem.path = "file";
      }
      throw error;
    } finally {
      bar.hidden = true;
      fill(doing);
    }
    sender.reset();
    fill(questions);
    await refresh();
  });
  await refresh();
  return h("section", { "aria-label": title }, h("h2", {}, title), list, sender);
}

export async function libraryPage(view) {
  fill(view, h("h1", {}, "Models and images"), await Promise.all(KINDS.map(section)));
}

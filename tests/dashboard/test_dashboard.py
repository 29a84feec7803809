"""The dashboard's flows in real Chromium, against a real worker."""

import re

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from playwright.sync_api import expect

from testbed import toy
from testbed.stack import JOB, LONG_JOB

MARKUP = "<img src=x onerror=alert(1)>"


def fill(page, values):
    for label, text in values.items():
        control = page.get_by_label(label, exact=True).first
        (control.select_option if control.evaluate("e => e.tagName") == "SELECT" else control.fill)(text)


def started(page, button, kind):
    """The id of what the form has started."""
    page.get_by_role("button", name=button).click()
    page.wait_for_url(f"**/#/{kind}/*")
    return page.url.rpartition("/")[2]


def finished(stack, **fields):
    return stack.client.wait(stack.client.submit(JOB | fields).id, 120)


@pytest.mark.parametrize("token", ["wrong", "“curly”"])
def test_a_wrong_token_is_refused_at_its_field(served, visit, token):
    expect(visit(served, token=token).get_by_label("Token")).to_have_accessible_description(re.compile("not valid"))


def test_from_a_checkpoint_to_a_failed_gate_a_hardening_job_and_the_history(stack, visit, toy_model, tmp_path):
    page = visit(stack, "/library")
    page.on("dialog", lambda dialog: dialog.accept())
    torch.save(safetensors.torch.load_file(toy_model / "model.safetensors"), tmp_path / "ours.pth.tar")
    images, models = (page.get_by_role("region", name=title) for title in ("Images", "Models"))
    images.get_by_label("File").set_input_files(tmp_path / "ours.pth.tar")  # which the folder must replace
    images.get_by_label("Or a folder").set_input_files(
        toy.write_class_folders(tmp_path / "a", *toy.stripes(400, seed=7))
    )
    expect(images.get_by_label("File")).to_have_value("")
    fill(images, {"Name": "our photos"})
    images.get_by_role("button", name="Upload").click()
    expect(images.get_by_label("Name")).to_have_accessible_description(re.compile("starting with a letter"))
    fill(images, {"Name": "our-photos"})
    images.get_by_role("button", name="Upload").click()
    expect(images.get_by_text("Uploaded our-photos")).to_be_visible()
    models.get_by_label("File").set_input_files(tmp_path / "ours.pth.tar")
    described = {"Architecture": "cifar_resnet20", "Mean": "0.5", "Std": "0.25", "Input size": "16"}
    fill(models, described | {"Classes": "\n".join(toy.CLASSES)})
    models.get_by_role("button", name="Upload").click()
    page.get_by_role("link", name="Gate it").click()

    fill(page, {"Images": "our-photos", "Most fooled": "5", "Bound ξ": "16/255", "JPEG quality": "90 to 95"})
    page.get_by_role("button", name="Add a threat").click()
    fill(page.get_by_role("group", name="Threat 2"), {"Most fooled": "90%", "Patch size": "4"})
    page.reload()
    page.get_by_role("button", name="Start the gate").click()
    expect(page.get_by_label("Most fooled").first).to_have_accessible_description(re.compile("did you mean 5%"))
    fill(page, {"Most fooled": "5%"})
    gate = stack.client.gate(started(page, "Start the gate", "gate"))
    assert gate.request["policy"]["threats"] == [
        {"max_fooling_rate": 0.05, "xi": "16/255", "processing": {"jpeg_quality": [90, 95]}},
        {"max_fooling_rate": 0.9, "patch": {"size": 4}},
    ]
    expect(page.get_by_role("heading", name="ours (version 1) failed")).to_be_visible()

    page.get_by_role("link", name="Harden this model").click()
    fill(page, {"Accuracy that may be lost": "5%"})
    spec = stack.client.job(started(page, "Submit", "job")).spec
    assert (spec["xi"], spec["harden"]["max_accuracy_loss"]) == (16 / 255, 0.05)
    assert spec["processing"]["jpeg_quality"] == [90, 95] and spec["dataset"] == "our-photos"
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_text("It left no model")).to_be_visible()

    page.get_by_role("link", name="Models").click()
    row = page.get_by_role("row").filter(has=page.get_by_role("link", name="ours", exact=True))
    expect(row).to_contain_text(re.compile(r"% or more.*failed"))
    row.get_by_role("link", name="ours").click()
    page.get_by_role("img", name="share of held-out images").hover()
    expect(page.locator(".tip")).to_contain_text(re.compile(r"version 1.*% fooled"))


def test_a_job_from_its_form_to_its_files_a_photo_and_a_changed_spec(served, visit, tmp_path):
    page = visit(served, "/new")
    fill(page, {"Model": "toy", "Images": "stripes", "Gradient images": "1,024", "Tags": MARKUP, "Bound ξ": "16"})
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_label("Bound ξ")).to_have_accessible_description(re.compile('did you mean "16/255"'))
    page.get_by_text("More settings").click()
    fill(page, {"Bound ξ": "8/255", "recipe": "classic", "seed": "3"})
    job = started(page, "Submit", "job")
    with page.expect_download() as download:
        page.get_by_role("button", name="δ (.npy)").click()
    assert download.value.suggested_filename == f"toy-{job[:8]}-perturbation.npy"
    assert np.array_equal(np.load(download.value.path()), served.client.perturbation(job))
    expect(page.locator(".facts")).to_contain_text(MARKUP)
    Image.fromarray(toy.stripes(1, contrast=(16, 16))[0][0]).save(tmp_path / "photo.png")
    page.get_by_label("Photo", exact=True).set_input_files(tmp_path / "photo.png")
    expect(page.get_by_text("Your photo: across")).to_be_visible()

    page.get_by_role("link", name="submit again").click()
    expect(page.get_by_label("Bound ξ")).to_have_value("8/255")
    fill(page, {"recipe": "auto", "Norm": "l2"})
    expect(page.get_by_label("Bound ξ")).to_have_value("")
    fill(page, {"Bound ξ": "0.2"})
    spec = served.client.job(started(page, "Submit", "job")).spec
    assert (spec["stop_at"], spec["prior"]["topk_ratio"], spec["seed"], spec["xi"]) == (None, 1, 3, 0.2)


def test_a_patch_job_offers_its_png(served, visit):
    page = visit(served, "/patch")
    fill(
        page,
        {"Model": "toy", "Images": "stripes", "Gradient images": "64", "Patch size": "6", "Patch place": "top_left"},
    )
    started(page, "Submit", "job")
    with page.expect_download() as download:
        page.get_by_role("button", name="Patch (PNG)").click()
    assert Image.open(download.value.path()).size == (6, 6)


def test_an_upload_asks_which_split_and_before_it_reuses_a_name(served, visit, tmp_path):
    (train, _), (test, _) = toy.stripes(12), toy.stripes(8, seed=1)
    np.savez(tmp_path / "both.npz", train_images=train, test_images=test)
    page, asked = visit(served, "/library"), []
    section = page.get_by_role("region", name="Images")

    def send(split, agree):
        page.once(
            "dialog", lambda dialog: asked.append(dialog.message) or (dialog.accept if agree else dialog.dismiss)()
        )
        section.get_by_label("Split").select_option(split)
        section.get_by_role("button", name="Upload").click()

    served.client.add("dataset", "asking", tmp_path / "both.npz", split="train")
    section.get_by_label("Name").fill("asking")
    section.get_by_label("File").set_input_files(tmp_path / "both.npz")
    page.once("dialog", lambda dialog: dialog.accept())
    section.get_by_role("button", name="Upload").click()
    expect(section.get_by_label("Split")).to_have_accessible_description(re.compile("several splits"))
    with page.expect_event("dialog"):
        send("all", agree=False)
    send("test", agree=True)
    row = section.get_by_role("row", name="asking")
    expect(row.get_by_text("Not used: the split train")).to_be_visible()
    row.get_by_text("Earlier versions").click()
    assert len(asked) == 2 and "kept as an earlier version" in asked[0]
    assert [asset.summary["images"] for asset in served.client.versions("dataset", "asking")] == [8, 12]
    expect(row.get_by_role("button", name="Restore")).to_be_visible()


def test_a_job_is_watched_live_and_cancelled(stack, visit):
    page = visit(stack, f"/job/{stack.client.submit(LONG_JOB).id[:8]}")
    page.on("dialog", lambda dialog: dialog.accept())
    expect(page.get_by_alt_text("δ so far")).to_be_visible()
    line = page.locator("polyline")
    expect(line).not_to_have_attribute("points", line.get_attribute("points"))
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_text("It kept its δ")).to_be_visible()


def test_a_sweep_is_started_and_its_jobs_are_told_apart(stack, visit):
    page = visit(stack, "/new-sweep")
    fill(page, {"Model": "toy", "Images": "stripes", "Gradient images": "256", "Seeds": "1", "What to compare": "grid"})
    fill(page, {"Setting 1": "xi", "Values of setting 1": "4/255, 8/255"})
    sweep = started(page, "Start the sweep", "sweep")
    expect(page.get_by_role("heading", name="The highest mean fooling rate")).to_be_visible()
    page.get_by_role("link", name="Its jobs").click()
    expect(page.get_by_role("checkbox")).to_have_count(2)
    for box in page.get_by_role("checkbox").all():
        box.check()
    page.get_by_role("button", name="Compare curves").click()
    legend = page.locator(".legend").first.locator("li")
    expect(legend).to_have_text(["xi=8/255", "xi=8/255 (validation)", "xi=4/255", "xi=4/255 (validation)"])
    colours = legend.locator("svg").evaluate_all("all => all.map(e => getComputedStyle(e).color)")
    assert colours[0] == colours[1] != colours[2] == colours[3]
    assert page.locator("svg text").first.bounding_box()["height"] >= 12
    page.locator("tbody a").first.click()
    page.get_by_role("link", name=sweep[:8]).click()
    expect(page.get_by_role("heading", name=f"Sweep {sweep[:8]}")).to_be_visible()


def test_a_reader_is_offered_nothing_that_would_be_refused(served, visit):
    job, token = (
        finished(served),
        served.http.post("/v1/tokens", json={"name": "viewer", "role": "read"}).json()["token"],
    )
    page = visit(served, token=token)
    for path in ("models", "model/toy", "gates", "jobs", f"job/{job.id}", "sweeps", "library"):
        expect(page.locator("main h1").first).to_be_visible()
        page.goto(f"{served.url}/#/{path}")
        page.reload()
        expect(page.locator("main h1").first).to_be_visible()
        expect(page.locator("a.button, input[type=file], button.primary, button:text('Delete')")).to_have_count(0)
    page.goto(f"{served.url}/#/new-gate")
    expect(page.get_by_text("may only read")).to_be_visible()

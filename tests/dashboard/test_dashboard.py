"""The dashboard's flows in real Chromium, against a real worker."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from testbed import toy
from testbed.stack import JOB, LONG_JOB, TOKEN, Stack

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Signs in by keyboard. Afterwards: no script error, policy violation, foreign request or token in a URL."""
    page, faults, urls = browser.new_page(), [], []
    page.set_default_timeout(90_000)
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: urls.append(request.url))

    def open_at(stack, path="", token=TOKEN):
        page.goto(f"{stack.url}/#{path}")
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type(token)
        page.keyboard.press("Enter")
        return page

    yield open_at
    page.close()
    assert not faults
    assert all(re.match(r"(blob:)?http://127\.0\.0\.1:", url) and TOKEN not in url for url in urls)


def test_a_wrong_token_is_refused_at_its_field(served, visit):
    expect(visit(served, token="wrong").get_by_label("Token")).to_have_accessible_description(re.compile("not valid"))


def test_a_patch_job_offers_its_png(served, visit):
    page = visit(served, "/new")
    page.get_by_label("Images", exact=True).select_option("stripes")
    for label, text in {"Model": "toy", "Gradient images": "64", "Patch size": "6"}.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_role("button", name="Submit").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Patch (PNG)").click()
    assert Image.open(download.value.path()).size == (6, 6)


def test_from_upload_to_result_to_a_photo(served, visit, toy_model, tmp_path):
    page = visit(served, "/library")
    photos = toy.write_class_folders(tmp_path / "photos", *toy.stripes(120, seed=7))
    for title, name, folder in (("Models", "from-browser", toy_model), ("Images", "browser-photos", photos)):
        section = page.get_by_role("region", name=title)
        section.get_by_label("Name").fill(name)
        section.get_by_label("Or a folder").set_input_files(folder)
        section.get_by_role("button", name="Upload").click()
        expect(section.get_by_role("cell", name=name, exact=True)).to_be_visible()

    page.get_by_role("link", name="New job").click()
    page.get_by_label("Model", exact=True).fill("from-browser")
    page.get_by_label("Images", exact=True).select_option("browser-photos")
    page.get_by_label("Gradient images").fill("512")
    page.get_by_label("Tags").fill(MARKUP)
    bound = page.get_by_label("Bound ξ")
    bound.fill("16")
    bound.press("Enter")
    expect(bound).to_have_accessible_description(re.compile('did you mean "16/255"'))
    bound.fill("16/255")
    bound.press("Enter")

    expect(page.get_by_role("heading", name="One δ of L∞ 16/255")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("button", name="δ (.npy)").click()
    assert np.array_equal(np.load(download.value.path()), served.client.perturbation(page.url.rpartition("/")[2]))
    Image.fromarray(toy.stripes(1, contrast=(16, 16))[0][0]).save(tmp_path / "photo.png")
    page.get_by_label("Photo").set_input_files(tmp_path / "photo.png")
    expect(page.get_by_text("Your photo: across")).to_be_visible()

    page.get_by_role("link", name="submit it again").click()
    expect(page.get_by_label("Gradient images")).to_have_value("512")
    expect(page.get_by_label("More fields")).to_have_value("")
    page.get_by_role("link", name="Jobs", exact=True).click()
    page.get_by_label("Tag").fill(MARKUP)
    expect(page.get_by_role("checkbox")).to_have_count(1)
    expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()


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


def test_a_job_is_watched_live_and_cancelled(served, visit):
    job = served.client.submit(LONG_JOB)
    page = visit(served, f"/job/{job.id}")
    chart = page.get_by_alt_text("Fooling rate so far")
    expect(page.get_by_alt_text("δ so far")).to_be_visible()
    expect(chart).to_be_visible()
    expect(chart).not_to_have_attribute("src", chart.get_attribute("src"))
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_text("It kept its δ")).to_be_visible()


def test_a_job_leads_to_hardening_its_model(served, visit):
    job = served.client.wait(served.client.submit(JOB | {"xi": "8/255", "seed": 3}).id, 120)
    page = visit(served, f"/job/{job.id}")
    page.get_by_role("link", name="Harden this model").click()
    expect(page.get_by_label("Model", exact=True)).to_have_value("toy")
    page.get_by_label("Accuracy that may be lost").fill("0.05")
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_text("attacking the original")).to_be_visible()
    spec = served.client.job(page.url.rpartition("/")[2]).spec
    assert spec["harden"]["max_accuracy_loss"] == 0.05 and spec["xi"] == job.spec["xi"]
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_text("It left no model")).to_be_visible()
    assert not any("job" in model.summary for model in served.client.assets("model"))


def test_curves_are_compared_and_a_sweep_is_read(served, visit):
    sweep = served.client.submit_sweep({"spec": JOB, "grid": {"prior": ["uniform", "history"]}, "seeds": [0]})
    page = visit(served, f"/sweep/{sweep.id}")
    expect(page.get_by_role("heading", name="The highest mean fooling rate")).to_be_visible()
    page.get_by_role("link", name="Jobs", exact=True).click()
    for cell in sweep.cells:
        page.get_by_label(f"Compare {cell.jobs[0][:8]}").check()
    page.get_by_role("button", name="Compare curves").click()
    expect(page.get_by_alt_text("Fooling rate against seconds")).to_be_visible()


def test_empty_and_disconnected_states_say_what_to_do(visit, tmp_path):
    with Stack(tmp_path, "embedded") as stack:
        page = visit(stack.start("api"))
        expect(page.get_by_text("No jobs yet")).to_be_visible()
        expect(page.get_by_text("Start one with `uapforge worker`")).to_be_visible()
        assert not page.context.cookies()  # so no other site's request carries a credential
        stack.kill("api")
        expect(page.get_by_text("The server does not answer")).to_be_visible()
        stack.start("api")
        expect(page.get_by_text("The server does not answer")).to_be_hidden()

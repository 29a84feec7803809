import base64
import io

import numpy as np
import pytest
from PIL import Image

from testbed import toy
from testbed.stack import JOB, LONG_JOB


def tried(stack, job, pixels):
    Image.fromarray(pixels).save(photo := io.BytesIO(), "PNG")
    return stack.http.post(f"/v1/jobs/{job.id}/try", content=photo.getvalue())


def fitted(stack, **fields):
    return stack.client.wait(stack.client.submit(JOB | fields).id, 120)


def test_a_photo_meets_the_jobs_own_model_at_once_and_leaves_nothing(stack, cnn, tmp_path):
    client, (photo, *_) = stack.client, toy.stripes(1, contrast=(16, 16))[0]
    for version, names in enumerate((["across", "b", "c", "d"], "wxyz")):
        client.add("model", "reused", toy.write_onnx(tmp_path / str(version), cnn, class_names=names))
        if not version:
            job = fitted(stack, model="reused")
    busy = client.submit(LONG_JOB)
    try:
        before = [each.id for each in client.jobs()], client.assets("dataset")
        assert tried(stack, job, photo).json()["clean_answer"] == "across"
        assert before == ([each.id for each in client.jobs()], client.assets("dataset"))
        assert "the photo" in stack.http.post(f"/v1/jobs/{job.id}/try", content=b"text").json()["detail"][0]["msg"]
    finally:
        client.cancel(busy.id)
    client.delete("model", "reused")
    assert "has been deleted" in tried(stack, job, photo).json()["detail"]


@pytest.mark.parametrize("fields", [{"processing": {"bit_depth": 6}}, {"patch": {"size": 6}}])
def test_a_photo_is_treated_as_the_job_treated_its_images(served, fields):
    job = fitted(served, **fields)
    for example in served.client.evidence(job.id).examples:
        photo = Image.open(io.BytesIO(base64.b64decode(example.clean_png)))
        found = tried(served, job, np.asarray(photo)).json()
        assert found["clean_answer"] == example.clean_answer and found["perturbed_png"] != found["clean_png"]
        assert "patch" in fields or found == example.model_dump()


def test_processing_that_hides_faint_stripes_changes_the_answer(served):
    """At 5 bits, these all fall on one level."""
    plain, coarse = fitted(served), fitted(served, processing={"bit_depth": 5})
    faint = [np.clip(np.sign(image - image.mean()) * 3 + 132, 0, 255).astype(np.uint8) for image in toy.stripes(4)[0]]
    answers = [{tried(served, job, photo).json()["clean_answer"] for photo in faint} for job in (plain, coarse)]
    assert len(answers[0]) > 1 == len(answers[1])


def test_a_photo_on_which_the_model_is_unsure_gets_two_answers(served):
    found = tried(served, fitted(served), np.full((16, 16, 3), 128, np.uint8)).json()
    assert found["clean_answer"] and found["perturbed_answer"]

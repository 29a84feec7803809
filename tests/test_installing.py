"""uapforge away from its checkout. The libraries are this environment's."""

import re
import subprocess
import sys
from pathlib import Path

from testbed.stack import JOB, Stack, stocked

ROOT = Path(__file__).parents[1]


def test_a_wheel_serves_its_pages_migrates_and_runs_a_job(tmp_path, toy_model, toy_data):
    install = [sys.executable, "-m", "uv", "pip", "install", "--no-deps", "--no-build-isolation", "--offline"]
    subprocess.run(
        [*install, "--no-cache", "--python", sys.executable, "--target", tmp_path / "site", ROOT], check=True
    )
    with Stack(tmp_path / "elsewhere", "embedded") as stack:
        stack.variables["PYTHONPATH"] = str(tmp_path / "site")
        where = [sys.executable, "-c", "import uapforge; print(uapforge.__file__)"]
        assert str(tmp_path) in subprocess.check_output(where, env=stack.environment(), cwd=stack.folder, text=True)
        client = stocked(stack.start("serve"), toy_model, toy_data).client
        assert b"Before and after" in client.download(client.wait(client.submit(JOB).id, 120).id, "report")
        files = [str(file.relative_to(ROOT / "uapforge/dashboard")) for file in ROOT.glob("uapforge/dashboard/**/*.js")]
        for path in files + re.findall(r'href="(\S+\.css)"', stack.http.get("/").text):
            assert stack.http.get(f"/{path}").is_success, path

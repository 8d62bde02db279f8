import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from servers import running

FILES = sorted((Path(__file__).parent.parent / "docker").glob("*.Dockerfile"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_an_image_is_not_root_and_its_start_and_health_commands_work(file, bundles):
    text = file.read_text()
    start, health = (
        json.loads(re.search(rf"^{word} .*?(\[.*\])$", text, re.M)[1]) for word in ("ENTRYPOINT", "HEALTHCHECK")
    )
    assert re.findall(r"^USER (.*)", text, re.M) == ["10001"]
    assert start[:3] == ["edgeproof", "serve", "/bundle"]
    with running(bundles["apode"], *start[3:], "--host", "127.0.0.1", EDGEPROOF_API_KEY="secret") as server:
        check = [sys.executable, *(part.replace("8000", str(server.port)) for part in health[1:])]
        assert subprocess.run(check).returncode == 0
    assert subprocess.run(check, capture_output=True).returncode == 1

"""Real builds against a package index on loopback, which wants a made-up token."""

import base64
import io
import json
import threading
import time
import uuid
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.config import requirements
from harness.config.compose import compose
from harness.errors import Refused
from harness.host.runtimes import building, choose, image, stages, torch_choice

TOKEN = "m4de-up-t0ken"


def wheel(name):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(f"{name}.py", "")
        about = {"METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n", "RECORD": ""}
        for file, text in (about | {"WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"}).items():
            archive.writestr(f"{name}-1.dist-info/{file}", text)
    return content.getvalue()


class Index(BaseHTTPRequestHandler):
    """/usual has the package `first`, and /extra has `second`. Any wheel can be fetched by its URL."""

    def do_GET(self):
        name = self.path.strip("/").rpartition("/")[2]
        if self.headers["Authorization"] != "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode():
            self.answer(401, b"")
        elif name.endswith(".whl"):
            self.answer(200, wheel(name.partition("-")[0]))
        elif self.path in ("/usual/first/", "/extra/second/"):
            self.answer(200, f'<a href="/{name}-1-py3-none-any.whl">{name}</a>'.encode())
        else:
            self.answer(404, b"")

    do_HEAD = do_GET

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def host(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:{TOKEN}@{host}/usual")
        monkeypatch.setenv("INDEX_TOKEN", TOKEN)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield host
        server.shutdown()


def project(folder, *lines):
    (folder / "requirements.txt").write_text("\n".join(lines))
    return requirements.resolved(compose([f"env.code={folder}"]), print)


@pytest.mark.docker
def test_an_extra_index_is_obeyed_and_no_part_of_the_image_holds_a_token(engine, host, tmp_path):
    private = f"http://me:${{INDEX_TOKEN}}@{host}"
    unique = f"never{uuid.uuid4().hex}; python_version < '3'"  # or an earlier test's image would serve
    lines = [f"--extra-index-url={private}/extra", "first", "second", unique]
    config = project(tmp_path, *lines, f"third @ {private}/third-1-py3-none-any.whl")
    client = engine.client
    build = torch_choice.pick(config, lambda each: image.find(client, stages.stages(config, each)[0].tag))
    packages, extras, _ = stages.stages(config, build)
    began = int(time.time())
    image._build(client, packages.tag, extras)
    built = client.images.get(extras.tag)
    described = json.dumps([built.attrs, built.history(), extras.announcement, config.plain()])
    for form in (TOKEN, image._unrecorded({})[image.UNRECORDED_ARGUMENT] + " PIP", "PIP_INDEX_URL="):
        assert form not in described
    written = ["(", "-newermt", f"@{began}", "-o", "-path", "/opt/build/*", ")"]
    search = ["find", "/", "-xdev", "-type", "f", *written, "-exec", "grep", "-Hc", TOKEN, "{}", ";"]
    lines = client.containers.run(extras.tag, search, network_mode="none", remove=True).decode().splitlines()
    assert [line for line in lines if not line.endswith(":0")] == []
    for name in ("first", "second", "third"):
        assert any(f"site-packages/{name}.py" in line for line in lines)


@pytest.mark.docker
@pytest.mark.parametrize("key", ["env.pip", "env.requirements"])
def test_a_package_that_cannot_be_installed_refuses_the_run_under_auto(host, key):
    line = f"absent @ http://me:${{INDEX_TOKEN}}@{host}/absent.tar.gz"
    said = []
    with pytest.raises(Refused, match=r"(?s)could not be built.*absent") as refusal:
        choose.choose(compose([]).but(env={key.removeprefix("env."): [line]}), said.append)
    assert TOKEN not in f"{refusal.value} {said}"
    assert ("env.requirements=false" in str(refusal.value)) == (key == "env.requirements")


def test_a_token_in_a_mirror_or_in_an_older_runs_requirement_is_in_no_file_of_a_stage(monkeypatch):
    monkeypatch.setenv("HARNESS_TORCH_INDEX", f"http://me:{TOKEN}@127.0.0.1/torch")
    config = compose([]).but(env={"pip": [f"a @ http://me:{TOKEN}@127.0.0.1/a.whl"]})
    packages, extras, _ = stages.stages(config, "cpu")
    for stage in (packages, extras):
        assert not any(TOKEN.encode() in content for content in stage.files.values())
        assert TOKEN in str(stage.variables)


def test_a_builds_log_hides_a_token_in_a_urls_path():
    url = "https://127.0.0.1/0123456789abcdef/simple"
    log = building.BuildLog({"PIP_INDEX_URL": url})
    log.read(f"error: no answer from {url}/torch/\n")
    assert "https://127.0.0.1/<hidden>/simple/torch/" in str(log.failure())


def test_a_variable_that_a_requirement_names_must_be_set(tmp_path):
    config = project(tmp_path, "-i http://me:${ABSENT_TOKEN}@127.0.0.1/simple", "a")
    assert config.env.requirements[0] == "--index-url http://me:${ABSENT_TOKEN}@127.0.0.1/simple"
    with pytest.raises(Refused, match=r"name \$\{ABSENT_TOKEN\}"):
        stages.network(stages.stages(config, "cuda13"))

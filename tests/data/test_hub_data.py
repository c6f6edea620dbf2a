"""Data sets on the Hub, through the real client and a stand-in server."""

import json
import threading
from urllib.parse import parse_qs, quote, unquote, urlsplit

import local_hub
import pytest
from helpers import as_text, documents, horovod, private_network

CONVERTED = "c0ffee" + "1" * 34
FILES = ["README.md", ".gitattributes", "top.txt", "en/test-0.txt", "en/train-0.txt", "en/train-1.txt", "de/a/b.txt"]
PAGE = 3
CHOOSE = """
import json, sys
from maskwright import InputError
from maskwright.data.readers.sources import find_sources
from maskwright.telemetry.log import Log

def chosen(address):
    try:
        return [source.path.as_posix().split("/snapshots/")[1][41:] for source in find_sources([address], None, Log())]
    except InputError as error:
        return error.code

print(json.dumps([chosen(address) for address in sys.argv[1:]]))
"""


class Handler(local_hub.Handler):
    """Cuts `siblings` short and serves the tree in pages, as the Hub does for a large data set."""

    def do_GET(self):
        url = urlsplit(self.path)
        if not url.path.startswith("/api/datasets/"):
            self.path = self.path.replace(CONVERTED, local_hub.COMMIT)
            return super().do_GET()
        owner, name, *rest = url.path.split("/")[3:]
        if (owner, name) != ("acme", "notes"):
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        is_converted = unquote("".join(rest[1:])) in ("refs/convert/parquet", CONVERTED)
        names = ["default/train/0.txt", "default/test/0.txt"] if is_converted else FILES
        if rest[:1] != ["tree"]:
            commit = CONVERTED if is_converted else local_hub.COMMIT
            return self.reply({"id": "acme/notes", "sha": commit, "siblings": [{"rfilename": n} for n in names[:PAGE]]})
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        more = {"Link": f'<{self.server.url}{url.path}?cursor={start + PAGE}>; rel="next"'}
        entries = [{"type": "file", "path": name, "size": 1, "oid": "0" * 40} for name in names[start : start + PAGE]]
        return self.reply(entries, headers=more if start + PAGE < len(names) else {})

    do_HEAD = do_GET

    def send_header(self, name, value):
        super().send_header(name, CONVERTED if name == "X-Repo-Commit" and "/default/" in self.path else value)


@pytest.fixture
def hub(tmp_path):
    for number, name in enumerate([*FILES, "default/train/0.txt", "default/test/0.txt"]):
        path = tmp_path / "hub/datasets/acme/notes" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(as_text(documents(10, seed=number)))
    with local_hub.Hub(tmp_path / "hub") as server:
        server.RequestHandlerClass = Handler
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_an_address_names_what_it_would_on_a_disk(hub):
    train = ["en/train-0.txt", "en/train-1.txt"]
    expected = {
        "acme/notes": ["de/a/b.txt", *train, "top.txt"],
        "acme/notes/en/": train,
        "acme/notes/e*": train,
        "acme/notes/*.txt": ["top.txt"],
        "acme/notes/**/*[pb].txt": ["de/a/b.txt", "top.txt"],
        "acme/notes@main/en/test-*": ["en/test-0.txt"],
        "acme/notes@refs/convert/parquet": ["default/train/0.txt"],
        f"acme/notes@{quote('refs/convert/parquet', safe='')}/default/test/0.txt": ["default/test/0.txt"],
        "acme/notes/fr": "empty-input",
        "acme/other": "missing-input",
        "acme": "missing-input",
    }
    done = hub.python("-c", CHOOSE, *(f"hf://datasets/{address}" for address in expected))
    assert dict(zip(expected, json.loads(done.stdout), strict=True)) == expected


def test_what_was_downloaded_serves_offline_but_never_in_part(hub, tmp_path):
    (tmp_path / "all.yaml").write_text("- hf://datasets/acme/notes/en")
    command = ("prepare", tmp_path / "all.yaml", "--out", tmp_path / "corpus", "--json")
    assert json.loads(hub.command(*command).stdout)["documents"] == 20
    assert not [path for _, path in hub.requests if "test-0" in path]
    hub.requests.clear()
    offline = "import os; os.environ['HF_HUB_OFFLINE'] = '1'\n"
    again = hub.python("-c", offline + "from maskwright.cli import main; main()", *command)
    assert json.loads(again.stdout)["documents"] == 20
    assert json.loads(hub.python("-c", offline + CHOOSE, "hf://datasets/acme/notes").stdout) == ["missing-input"]
    assert not hub.requests


@private_network
def test_one_rank_lists_for_all(hub, tmp_path, monkeypatch):
    ranks = []
    for rank in range(2):
        for name, value in horovod(rank, 2).items():
            monkeypatch.setenv(name, str(value))
        ranks.append(
            hub.start("-m", "maskwright", "prepare", "hf://datasets/acme/notes", "--out", tmp_path / "a", "--json")
        )
    outputs = [rank.communicate() for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    assert json.loads(outputs[0][0])["documents"] == 40
    assert len([path for _, path in hub.requests if path.startswith("/api/datasets/") and "/tree/" not in path]) == 1

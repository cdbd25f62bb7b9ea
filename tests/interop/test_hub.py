"""A hub on loopback, one of whose answers fails."""

import hashlib
import http.server
import os
import subprocess
import sys
import threading

import pytest
from kit import stored


@pytest.mark.slow
def test_a_failing_hub_is_not_taken_to_lack_the_file(cli, save, tmp_path):
    cli("export", save(do_normalize=True, normalize_eps=1e-7), tmp_path / "model")
    failing = {"preprocessor_config.json"}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = tmp_path / "model" / self.path.rpartition("/")[2]
            content = path.read_bytes() if path.is_file() and path.name not in failing else b""
            self.send_response(502 if path.name in failing else 200 if content else 404)
            headers = {"X-Repo-Commit": "0" * 40, "ETag": hashlib.sha1(content).hexdigest()}
            if not path.is_file() and path.name != "added_tokens.json":  # A mirror does not say why.
                headers["X-Error-Code"] = "EntryNotFound"
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    def run():
        code = "import time; time.sleep = lambda _: None; from earful.cli.main import main; main()"
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }
        environment = os.environ | hub | {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", code, "import", "someone/model", tmp_path / "out.pt"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        assert "the hub did not give it" in run().stderr and not (tmp_path / "out.pt").exists()
        failing.clear()
        assert run().returncode == 0 and stored(tmp_path / "out.pt")["settings"]["do_normalize"]
        failing |= {"config.json", "vocab.json", "processor_config.json"}  # The cache knows about these.
        assert run().returncode == 0
        server.shutdown()

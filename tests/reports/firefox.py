"""Debian's Firefox, by WebDriver BiDi. Playwright drives only a build of its own."""

import itertools
import json
import subprocess
import time
from contextlib import contextmanager

from websockets.sync.client import connect

KEYS = {"Enter": "\ue007", "Escape": "\ue00c", "ArrowRight": "\ue014", "ArrowDown": "\ue015"}


@contextmanager
def firefox(profile):
    profile.mkdir()
    # It needs no host, and is not to call home.
    (profile / "user.js").write_text('user_pref("network.dns.disabled", true);\n')
    command = [
        "firefox-esr",
        "--headless",
        "--no-remote",
        "--profile",
        profile,
        "--remote-debugging-port",
        "0",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not (server := profile / "WebDriverBiDiServer.json").exists() or not server.read_text():
                assert process.poll() is None, "Firefox did not start"
                time.sleep(0.05)
            url = "ws://{ws_host}:{ws_port}/session".format(**json.loads(server.read_text()))
            with connect(url, max_size=None, proxy=None) as socket:
                yield Firefox(socket)
        finally:
            process.terminate()


class Firefox:
    def __init__(self, socket):
        self._socket, self._ids = socket, itertools.count()
        self.problems = []  # what pages logged as errors or warnings
        self.send("session.new", capabilities={})
        self.send("session.subscribe", events=["log.entryAdded"])
        self.context = self.send("browsingContext.create", type="tab")["context"]
        self.send(
            "browsingContext.setViewport", context=self.context, viewport={"width": 1280, "height": 900}
        )

    def send(self, method, timeout_s=None, **params):
        self._socket.send(json.dumps({"id": (id := next(self._ids)), "method": method, "params": params}))
        while (answer := json.loads(self._socket.recv(timeout_s))).get("id") != id:
            if answer["type"] == "event" and answer["params"]["level"] in ("error", "warn"):
                self.problems.append(answer["params"]["text"])
        assert answer["type"] == "success", answer
        return answer["result"]

    def evaluate(self, expression):
        """Its value, as JSON would give it, once the page has drawn what was asked of it before."""
        settled = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
        script = f"{settled}.then(async () => JSON.stringify(await ({expression}) ?? null))"
        result = self.send(
            "script.evaluate", expression=script, target={"context": self.context}, awaitPromise=True
        )
        assert result["type"] == "success", result["exceptionDetails"]["text"]
        return json.loads(result["result"]["value"])

    def wait_for(self, condition):
        while not self.evaluate(f"Boolean({condition})"):
            assert self.problems == []

    def open(self, address):
        try:
            self._navigate(address, timeout_s=30)
        except TimeoutError:  # on a busy machine, Firefox can leave a navigation unanswered for good
            self._navigate(address, timeout_s=None)
        self.wait_for("document.body.dataset.ready")

    def _navigate(self, address, timeout_s):
        for url in ("about:blank", address):
            self.send("browsingContext.navigate", timeout_s, context=self.context, url=url, wait="complete")

    def words(self, selector):
        return " ".join(self.evaluate(f"document.querySelector({selector!r}).innerText").split())

    def box(self, selector):
        found = f"document.querySelector({selector!r})"
        self.evaluate(f"{found}.scrollIntoView({{ block: 'center' }})")
        return self.evaluate(f"{found}.getBoundingClientRect()")

    def click(self, selector):
        box = self.box(selector)
        self.click_at(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)

    def click_at(self, x, y):
        move = {"type": "pointerMove", "x": round(x), "y": round(y)}
        self._perform(
            "pointer", [move, *({"type": type, "button": 0} for type in ("pointerDown", "pointerUp"))]
        )

    def press(self, *keys):
        self._perform(
            "key",
            [{"type": type, "value": KEYS.get(key, key)} for key in keys for type in ("keyDown", "keyUp")],
        )

    def _perform(self, device, actions):
        self.send(
            "input.performActions",
            context=self.context,
            actions=[{"type": device, "id": device, "actions": actions}],
        )

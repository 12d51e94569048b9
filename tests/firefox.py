"""A minimal client of Firefox's Marionette protocol. Playwright drives only its own build of Firefox."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager

TIMEOUT_SECONDS = 120
PREFERENCES = {
    "marionette.port": 0,  # Firefox chooses a free port and writes it to the profile
    "browser.download.folderList": 2,  # use browser.download.dir
    # Without name resolution, the browser's background services reach no host.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}


class FirefoxSession:
    """A WebDriver session. Each message is its length in bytes, a colon, and JSON."""

    def __init__(self, stream, download_directory):
        self._stream, self.download_directory = stream, download_directory
        self._read_message()  # the greeting
        self.send_command("NewSession", timeouts={"implicit": 60_000})

    def _read_message(self):
        length = b"".join(iter(lambda: self._stream.read(1) or b":", b":"))
        return json.loads(self._stream.read(int(length)))

    def send_command(self, name, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{name}", parameters]).encode()
        self._stream.write(b"%d:%b" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._read_message()
        assert error is None, error
        return result.get("value") if isinstance(result, dict) else result

    def find_element(self, selector):
        """Wait for an element that matches `selector`, and return its id."""
        [element_id] = self.send_command("FindElement", using="css selector", value=selector).values()
        return element_id

    def wait_until_rendered(self):
        self.find_element("main[aria-busy=false]")

    def open_url(self, url):
        self.send_command("Navigate", url="about:blank")
        self.send_command("Navigate", url=url)
        self.wait_until_rendered()

    def click_element(self, selector):
        self.send_command("ElementClick", id=self.find_element(selector))
        self.wait_until_rendered()

    def type_text(self, selector, text):
        self.send_command("ElementSendKeys", id=self.find_element(selector), text=text)
        self.wait_until_rendered()

    def evaluate_script(self, expression, *arguments):
        return self.send_command("ExecuteScript", script=f"return {expression}", args=arguments)

    def get_texts(self, selector):
        return self.evaluate_script("[...document.querySelectorAll(arguments[0])].map((e) => e.textContent)", selector)


def wait_for_text(path):
    """Return the content of the file `path` once it is not empty."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (path.exists() and path.stat().st_size):
        assert time.monotonic() < deadline, f"Firefox did not write {path}"
        time.sleep(0.1)
    return path.read_text(encoding="utf-8-sig")


@contextmanager
def start_firefox(executable, profile_directory):
    """Yield a session of a headless Firefox, whose downloads go to `profile_directory`."""
    preferences = PREFERENCES | {"browser.download.dir": str(profile_directory)}
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in preferences.items())
    (profile_directory / "user.js").write_text("".join(lines))
    command = [executable, "--headless", "--marionette", "--no-remote", "--profile", profile_directory]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            address = ("127.0.0.1", int(wait_for_text(profile_directory / "MarionetteActivePort")))
            with socket.create_connection(address, TIMEOUT_SECONDS) as client, client.makefile("rwb") as stream:
                yield FirefoxSession(stream, profile_directory)
        finally:
            process.terminate()

"""The status page in a real headless Chromium."""

import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock
from urllib.parse import quote

import numpy as np
import psutil
import pytest
from selenium import webdriver
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput

import apex_replay as ar
from building import need
from support import eventually, free_port, shard_pids
from watching import TOKEN, token_file

pytestmark = pytest.mark.slow

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server"""
MARKUP = "<img src=x onerror=alert(1)>"
PIXELS = """
    const image = document.querySelector(arguments[0]);
    const [width, height] = [image.naturalWidth, image.naturalHeight];
    const context = new OffscreenCanvas(width, height).getContext("2d");
    context.drawImage(image, 0, 0);
    return [...context.getImageData(0, 0, width, height).data];
"""
CONTRASTS = """
    const luminance = (colour) => {
        const linear = colour.match(/\\d+/g).map((each) => ((each / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05;
    };
    return [...document.querySelectorAll(".card :is(h2, .figure, .note)")].map((text) => {
        let opacity = 1;
        for (let e = text; e; e = e.parentElement) opacity *= getComputedStyle(e).opacity;
        const paper = luminance(getComputedStyle(text.closest(".card")).backgroundColor);
        const ink = opacity * luminance(getComputedStyle(text).color) + (1 - opacity) * paper;
        return Math.max(ink / paper, paper / ink);
    });
"""


class Browser:
    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def each(self, selector, expression="e.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map((e) => {expression})"
        return self.run(script, selector)

    def wait_for(self, selector, words):
        eventually(lambda: any(words in text for text in self.each(selector)))

    def shown(self, selector):
        """The text that a user can see there."""
        return "".join(self.each(selector, "e.checkVisibility() ? e.innerText : ''"))

    def enter(self, token):
        self.driver.find_element("id", "token").send_keys(token + "\n")

    def point_at(self, selector, kind):
        pointer = ActionBuilder(self.driver, PointerInput(kind, kind), duration=0)
        pointer.pointer_action.move_to(self.driver.find_element("css selector", selector)).click()
        pointer.perform()

    def emulate(self, width, scheme):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def errors(self):
        return [entry["message"] for entry in self.driver.get_log("browser")]


@pytest.fixture(scope="module")
def chromium():
    need("chromium")
    need("chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS.split() + ["--no-sandbox"] * is_root:
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP rebound.test 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    with (
        mock.patch.dict(os.environ, SE_OFFLINE="true", no_proxy="*"),
        webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver,
    ):
        yield Browser(driver)


@pytest.fixture
def browser(chromium):
    # A page remembers the last service on its port, for as long as its tab is open.
    chromium.run("try { sessionStorage.clear() } catch {}")
    chromium.driver.get("about:blank")
    chromium.errors()
    chromium.emulate(1300, "light")
    return chromium


@contextlib.contextmanager
def suspended(pid):
    psutil.Process(pid).suspend()
    try:
        yield
    finally:
        psutil.Process(pid).resume()


def test_the_page_follows_a_run_from_empty_to_gone(browser, serve):
    server = serve(shards=2, http_port=0, alpha=1, epsilon=0, tables={"replay": {}, "colour": {}})
    browser.driver.get(server.http_url)
    browser.wait_for("h1", "No items yet")
    assert f"apex-replay loadtest {server.address}" in browser.shown("#first-steps")

    rng = np.random.default_rng(0)
    obs, colour = (
        rng.integers(256, size=s, dtype="u1") for s in [(400, 4, 20, 30), (1, 16, 17, 3)]
    )
    priorities = np.repeat([1.0, 9.0], [300, 100])
    priorities[350] = 9.25
    with ar.Client(server.address) as client, ar.Client(server.address, table="colour") as other:
        client._backend.cluster.sender.name = MARKUP
        keys = client.insert({"obs": obs, MARKUP: np.arange(400)}, priorities)
        other.insert({"camera": colour})
        client.sample(1200)
        browser.wait_for("#ratio .note", "3 in all")
        browser.wait_for("#actors li", MARKUP)
    assert browser.each("#size, #inserts .note") == ["400", "In the last 10 s; 400 in all"]
    assert not browser.shown("#first-steps")
    # 1200.25 ** 2 / (300 + 99 * 81 + 9.25 ** 2) is 171.4. The last 100 have 75% of the mass.
    browser.wait_for("#priorities .figure", "171effective sample size")
    items, draws = (
        browser.each(f"#priorities rect.{kind}", "e.height.baseVal.value")
        for kind in ("faint", "solid")
    )
    assert (items[0] / items[1], draws[1] / draws[0]) == pytest.approx((3, 3), rel=0.01)
    assert browser.each("#ages rect")
    assert len(browser.each(".chart .line")) >= 3

    browser.wait_for("#top li:first-child .key", str(keys[350]))
    assert browser.each("#top li:first-child :is(h3, dt, dd)") == ["9.25", MARKUP, "350"]
    assert not browser.each("img[src=x]")
    eventually(lambda: all(browser.each("#top img", "e.complete")))
    assert browser.run(PIXELS, "#top figure > img")[::4] == obs[350, -1].ravel().tolist()

    shades = []
    for width, scheme in [(360, "dark"), (800, "light")]:
        browser.emulate(width, scheme)
        eventually(lambda: browser.run("return document.body.scrollWidth <= innerWidth"))
        assert browser.each("#shards .scroll", "e.scrollWidth - e.clientWidth") == [0]
        shades += browser.each("body", "getComputedStyle(e).backgroundColor.match(/\\d+/)[0]")
    assert int(shades[0]) < 64 < 192 < int(shades[1])

    browser.each("#tables a:last-child", "e.click()")
    browser.wait_for("#top figcaption", "camera")
    eventually(lambda: all(browser.each("#top img", "e.complete")))
    shown = np.reshape(browser.run(PIXELS, "#top figure > img"), (16, 17, 4))
    np.testing.assert_array_equal(shown[..., :3], colour[0])
    browser.each("#spans a:last-child", "e.click()")
    browser.wait_for("#inserts .chart", "h ago")
    assert browser.each("#tables [aria-current=true]") == ["colour"]

    first, second = shard_pids(server)
    with suspended(second):
        browser.wait_for("h1", "Shard 1 is down")
        assert browser.each("#shards tr:last-child .problem")
        assert browser.shown("#capacity") == "items on 1 of 2 shards"
        with suspended(first):
            browser.wait_for("h1", "2 of 2 shards are down")
            assert browser.shown("#fill, .figure") == ""
            assert "held 1 item when last heard from" in browser.shown("#detail")
    browser.wait_for("h1", "Idle")
    assert browser.errors() == []  # which also shows that it asked for nothing from outside
    server.close()
    browser.wait_for("h1", "The service does not answer")
    assert browser.shown("#stale").startswith("Not live: these figures are from")
    for scheme in ("light", "dark"):
        browser.emulate(360, scheme)
        assert min(browser.run(CONTRASTS)) >= 4.5  # WCAG's level AA


def test_the_form_asks_for_the_token_and_says_when_it_is_wrong_or_has_changed(
    browser, serve, tmp_path
):
    options = {"http_port": free_port(), "token_file": token_file(tmp_path)}
    options["tables"] = {"private": {}}
    server = serve(**options)
    with ar.Client(server.address, token=TOKEN, table="private") as client:
        client.insert({"x": np.arange(777)})
    browser.driver.get(server.http_url)
    for wrong in ("horse", "h\u014drse"):
        browser.driver.refresh()
        browser.wait_for("h1", "This page needs the token")
        browser.enter(wrong)
        browser.wait_for("h1", "That token is wrong")
    assert "private" not in browser.driver.page_source
    browser.enter(f" {TOKEN} ")
    browser.wait_for("#size", "777")
    assert not browser.shown("#sign-in")
    browser.driver.refresh()
    browser.wait_for("#size", "777")
    assert "horse" not in browser.driver.current_url

    server.close()
    options["token_file"].write_text("another")
    serve(**options)
    browser.wait_for("h1", "The token has changed")
    assert not any(word in browser.driver.page_source for word in ("private", ">777<"))
    browser.enter("another")
    browser.wait_for("#detail", "It held 777 items")
    assert browser.shown("#size") == "0"


def test_a_browser_gets_in_with_the_token_as_its_password(browser, serve, tmp_path):
    url = serve(http_port=0, token_file=token_file(tmp_path)).http_url
    browser.driver.get(url.replace("//", "//me:wrong@"))
    browser.wait_for("h1", "That token is wrong")
    browser.driver.get(url.replace("//", f"//me:{quote(TOKEN)}@"))
    browser.wait_for("h1", "No items yet")


def test_a_bookmark_of_a_table_that_is_gone_leads_to_the_others(browser, serve):
    url = serve(http_port=0, tables={"one": {}, "two": {}}).http_url
    browser.driver.get(f"{url}/#table={quote(MARKUP)}&span_s=7")
    browser.wait_for("#detail", f"no table named \u201c{MARKUP}\u201d")
    browser.driver.find_element("link text", "two").click()
    browser.wait_for("#tables [aria-current=true]", "two")
    assert not browser.shown("#other-tables")


def test_an_items_text_stays_text_and_its_ragged_fields_show_their_lengths(browser, serve):
    server = serve(http_port=0)
    with ar.Client(server.address) as client:
        obs = {
            "mission": [MARKUP, "half \ud83d " + "long " * 99],
            "tokens": ar.Ragged([[1] * 7, []]),
        }
        client.insert({"obs": obs, "meta": ar.Objects([{"a": MARKUP}, None]), "blob": [b"ab"] * 2})
        browser.driver.get(server.http_url)
        for shown in (MARKUP, repr({"a": MARKUP}), "length 7", "2 bytes", "…"):
            browser.wait_for("#top", shown)
    assert not browser.driver.find_elements("css selector", "#top bdi *")
    assert not browser.errors()


def test_a_card_keeps_line_breaks_and_unfolds_to_show_every_field(browser, serve):
    server = serve(http_port=0)
    rgba = np.random.default_rng(0).integers(256, size=(1, 16, 17, 4), dtype="u1")
    rgba[..., 3] = 255
    obs = {"front": rgba, "map": ["SF\nFG"], "wrist": np.ones((1, 1, 20, 20), "f4")}
    extras = {f"f{index:02}": [index] for index in range(12)}
    with ar.Client(server.address) as client:
        client.insert({"obs": obs, "reward": [1000.0], "extras": extras})
        browser.emulate(360, "light")
        browser.driver.get(server.http_url)
        browser.wait_for("#top button", "Show 4 more fields")
        assert browser.each("#top dd", "e.innerText")[:2] == ["SF\nFG", "1000"]
        assert browser.shown("#top figcaption b") == "obs.frontobs.wrist"
        eventually(lambda: all(browser.each("#top img", "e.complete")))
        assert browser.run(PIXELS, "#top figure > img") == rgba.ravel().tolist()
        assert "f11" not in browser.shown("#top dt")
        browser.each("#top button", "e.click()")
        client.insert({"obs": obs, "reward": [2.0], "extras": extras}, 7)
        browser.wait_for("#top h3", "7")
    assert browser.shown("#top dt").count("extras.f11") == 2
    assert browser.run("return document.body.scrollWidth <= innerWidth")


def test_an_open_page_adds_up_what_restarts_of_the_whole_service_lose(browser, serve):
    options = {"http_port": free_port(), "tables": {"replay": {}, "other": {}}}
    server = serve(**options)
    browser.driver.get(server.http_url)
    for count, words in [(1200, "It held 1,200 items"), (34, "It lost 1,234 items in all")]:
        with ar.Client(server.address) as client:
            client.insert({"x": np.arange(count)})
        browser.wait_for("#size", f"{count:,}")
        server.close()
        server = serve(**options)
        browser.wait_for("#detail", words)
    browser.driver.refresh()
    browser.wait_for("h1", "The service restarted 2 times")
    assert browser.each("#tables a", "e.dataset.level") == ["warning", "warning"]
    assert "apex_replay.Actor(" in browser.shown("#first-steps")

    with ar.Client(server.address) as client:
        client.insert({"x": np.arange(56)})
    browser.wait_for("#size", "56")
    psutil.Process(shard_pids(server)[0]).kill()
    browser.wait_for("#shards .restarts", "1 restart, 56 items lost, up for")
    server.close()
    serve(**options)
    browser.wait_for("#detail", "Earlier restarts of its shards lost 56 items more.")


def test_a_page_does_not_say_that_a_data_directory_lost_its_items(browser, serve, tmp_path):
    options = {"http_port": free_port(), "data_dir": tmp_path}
    server = serve(**options)
    with ar.Client(server.address) as client:
        client.insert({"x": np.arange(55)})
    browser.driver.get(server.http_url)
    browser.wait_for("#size", "55")
    server.close()
    serve(**options)
    browser.wait_for("#detail", "55 items when this page last saw it, and restored 55 items")


def test_a_mouse_pauses_the_highest_priorities_and_says_so_but_a_tap_does_not(browser, serve):
    server = serve(http_port=0, epsilon=0)
    with ar.Client(server.address) as client:
        client.insert({"obs": np.zeros((1, 20, 20), "u1")}, 1)
        browser.driver.get(server.http_url)
        browser.wait_for("#top h3", "1")
        browser.point_at("#top img", "mouse")
        browser.wait_for("#top .legend", "Paused")
        browser.point_at("#top img", "touch")
        client.insert({"obs": np.zeros((1, 20, 20), "u1")}, 7)
        browser.wait_for("#top h3", "7")
    assert not browser.shown("#top .legend")


def test_a_site_that_rebinds_its_name_reads_nothing(browser, serve):
    browser.driver.get(
        serve(http_port=0).http_url.replace("127.0.0.1", "rebound.test") + "/metrics"
    )
    (text,) = browser.each("body")
    assert text.startswith("The service does not know this host name")


def test_the_page_says_what_leaves_and_what_a_learner_waits_for(browser, serve):
    server = serve(shards=2, http_port=0, sampler="top", max_uses=1)
    browser.driver.get(server.http_url)
    with ThreadPoolExecutor(1) as pool, ar.Client(server.address) as client:
        client.insert({MARKUP: np.arange(10)}, np.arange(10))
        client.sample(3)
        batch = pool.submit(client.sample, 1, where={MARKUP: 99})
        browser.wait_for("#reasons dd", f"{MARKUP} == 99")
        assert "after its first draw (3 items so far)" in browser.shown("#reasons")
        assert browser.shown("#priorities .figure") == "Highest first"
        client.insert({MARKUP: [99]})
        batch.result(20)
    eventually(lambda: browser.each("#reasons dt") == ["Leaving"])
    assert (browser.each("#reasons img"), browser.errors()) == ([], [])
